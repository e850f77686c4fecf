"""Starting jobs, from a command or from a user's own program."""
