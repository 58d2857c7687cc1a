"""From what training left to a folder that the engine reads correctly."""
