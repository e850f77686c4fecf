"""One module per command. Argument parsing ends here."""
