"""The stages of a run. Each does its work through a back end, measures the result and has a gate judge it."""
