"""The `box-jenkins` method: for each output, a transfer function from each input, plus a noise model of its own.

    y[t] = sum over j of G_j(q) u_j[t - d_j] + v[t]

Each G_j has order 0 to 3 and a real dead time d_j. An autoregression with slow lags whitens v, so that drift and
interference cannot change the plant (Box and Jenkins, *Time Series Analysis*, 1970). Level shifts in v are regressors
(Tsay, J. Forecasting 7, 1988).
"""

from latentgym.identification.box_jenkins.method import fit

__all__ = ["fit"]
