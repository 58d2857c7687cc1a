"""The tuned model against its base."""
