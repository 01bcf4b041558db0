"""Prepares a record for every method: scaling, gaps, outliers, lagged moments, feedback and dead time."""
