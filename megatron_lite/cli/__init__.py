"""One module for each command, which resolves its flags and calls the library."""
