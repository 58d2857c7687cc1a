"""Training rows, from the file to token ids."""
