"""Reads a model's files, headers and tensor bytes from a folder, an archive, S3 or the Hub."""
