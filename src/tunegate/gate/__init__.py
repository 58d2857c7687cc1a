"""Suites over tables, giving a report."""
