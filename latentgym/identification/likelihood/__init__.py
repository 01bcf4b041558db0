"""The likelihood of a state-space model, from lagged moments or from samples, and its optimiser."""
