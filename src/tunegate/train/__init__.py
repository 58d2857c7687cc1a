"""Supervised fine-tuning under torchrun."""
