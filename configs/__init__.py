"""Shipped data: example pipelines, expectation suites and engine facts."""
