"""The nonlinear filter on one sample at a time."""

import numpy as np

from latentgym.core.validation import Array
from latentgym.nonlinear.model import NonlinearModel
from latentgym.nonlinear.network import take_sample
from latentgym.statespace.delays import get_register_layout


class Stream:
    """The running state of a `NonlinearModel`, in standardised units.

    Attributes:
        z: (x, the signals at the taps, 1).
        history: (1 + the longest lag, p) the latest inputs, newest first.
    """

    def __init__(self, model: NonlinearModel) -> None:
        self.model = model
        taps = model.scaling.taps
        self.z = np.zeros(model.network.M.shape[1])
        self.z[-1] = 1.0
        self.history = np.zeros((1 + taps.lags.max(initial=0), len(model.input_names)))
        self._scaling = np.array([model.scaling.means, model.scaling.scales])
        self._taps = np.array(taps)
        self._register_channels, self._register_lags = get_register_layout(taps)

    @property
    def state(self) -> Array:
        """A copy of the predicted state (order,)."""
        core = self.z[: len(self.model.network.K)]
        if len(self.history) == 1:
            return core.copy()
        return np.concatenate([core, self.history[self._register_lags - 1, self._register_channels]])

    def take_sample(self, u: Array, y: Array, *, advance: bool) -> Array:
        """Return the innovation (m,) in the user's units, with 0 for a gap. With `advance`, go to the next sample."""
        network = self.model.network
        return take_sample(*network, self._scaling, self._taps, self.z, self.history, u, y, advance)
