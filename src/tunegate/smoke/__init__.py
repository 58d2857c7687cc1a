"""Builds the requests of the smoke test, and sends them to an endpoint."""
