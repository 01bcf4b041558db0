"""`lg.compare` and its relatives: they run an evaluation, and return its results as a table."""
