"""From data to a `FitResult`, as pure functions. Nothing here depends on an estimator class."""
