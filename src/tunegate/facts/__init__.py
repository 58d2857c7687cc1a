"""Measurements as tables. Nothing here decides a verdict."""
