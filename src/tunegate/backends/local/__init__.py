"""The back end on this machine."""
