"""Compares the tuned model with its base model and with the live one."""
