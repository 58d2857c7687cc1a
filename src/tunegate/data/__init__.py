"""Reads training rows from files and turns them into token ids."""
