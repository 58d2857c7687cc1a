"""Converts what training saved into a model folder that the serving engine reads correctly."""
