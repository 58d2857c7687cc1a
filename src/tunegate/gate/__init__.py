"""Judges tables of facts by suites of rules, and reports the findings."""
