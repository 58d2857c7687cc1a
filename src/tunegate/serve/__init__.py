"""Endpoints: starting, probing, promoting and removing them."""
