"""Records the layouts of model types from transformers, so that a check needs no torch. See docs/architecture.md."""
