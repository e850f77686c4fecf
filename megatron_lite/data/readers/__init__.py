"""Records from files of text in any format, for every command that reads text. Start at `reader.RecordReader`."""
