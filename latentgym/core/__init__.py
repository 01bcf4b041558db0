"""Validation, limits, linear algebra, Riccati equations, the archive container, and runtime settings."""
