"""Prefect tasks: retries, logs and artifacts around library calls."""
