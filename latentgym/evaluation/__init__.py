"""Metrics, measures and sweeps. They return data; `reporting` presents it."""
