"""The nonlinear filter: a linear one plus one hidden layer; its training, its selection, and its local models."""
