"""Runs, receipts and releases under TUNEGATE_HOME."""
