"""Scores the models' answers, and compares the scores of two models."""
