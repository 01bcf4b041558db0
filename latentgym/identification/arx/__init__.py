"""The `arx` method: a regression on many lags under a Gaussian prior, reduced to a small state-space model.

The prior's level and decay, for each channel, maximise the marginal likelihood (Chen, Ohlsson and Ljung, Automatica
48, 2012). The two-layer optimum then gives the lowest order that loses nothing.
"""

from latentgym.identification.arx.method import fit

__all__ = ["fit"]
