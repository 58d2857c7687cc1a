"""Measures models, data and answers into tables. The suites in configs/suites/ judge those tables."""
