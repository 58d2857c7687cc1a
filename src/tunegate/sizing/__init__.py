"""Forecasts what serving a model costs, and how fast it is."""
