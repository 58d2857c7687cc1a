"""The pipeline file as typed models."""
