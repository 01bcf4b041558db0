"""LQG from an estimator, and the estimated-state wrapper."""
