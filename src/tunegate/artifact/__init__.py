"""A model wherever it lies: files, headers and tensor bytes."""
