"""The `state-space` method: one joint model, in which the inputs and the noise share all states.

A subspace method gives the start (Chiuso, Automatica 43, 2007), and the prediction-error method refines it to the
maximum of the likelihood (Ljung, *System Identification*, 1999). The order has the best penalised likelihood.
"""

from latentgym.identification.state_space.method import fit

__all__ = ["fit"]
