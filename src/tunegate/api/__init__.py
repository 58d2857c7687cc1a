"""The calls that need no run: check, export and diagnose."""
