"""Metrics, sweeps and comparisons. They return data; `reporting` presents it."""
