"""A running filter that reports when the plant departs from its model."""

import functools
from collections.abc import Mapping
from typing import ClassVar, override

import numpy as np

from latentgym.core.recursion import propagate_batch
from latentgym.core.validation import Array
from latentgym.data.trajectory import Trajectory
from latentgym.estimators.tracker import ModelTracker
from latentgym.statespace.change_detection import Alarm, ChangeDetector
from latentgym.statespace.model import InnovationModel

BLOCK_ROWS = 128


class MonitoredTracker(ModelTracker):
    """A tracker that also tests its innovations for a change of the plant.

    `alarms` and `is_alarmed` cover every sample up to the last `advance`. They do not affect the filter.
    Samples are inspected in blocks, or when either property is read.

    Args:
        model: The model to filter with, and to test.
        sample_count: The size of the model's training data; infinite for an exact model.
    """

    saved_fields: ClassVar[Mapping[str, str]] = {
        **ModelTracker.saved_fields,
        "change_detector": "_detector",
        "block_signals": "_rows",
        "block_input_std": "_input_std",
        "block_row_count": "_row_count",
        "inspected_row_count": "_inspected_count",
        "block_size": "_block_size",
    }

    def __init__(self, model: InnovationModel, sample_count: float) -> None:
        self._sample_count = sample_count
        _compile_kernels()
        super().__init__(model)

    @override
    def reset(self) -> Array:
        state = super().reset()
        self._detector = ChangeDetector(self.model, self._sample_count)
        self._rows = np.zeros((BLOCK_ROWS, len(self._signal)))
        self._input_std = np.zeros((BLOCK_ROWS, len(self._tap_offset)))
        self._row_count = 0
        self._inspected_count = 0
        self._block_size = BLOCK_ROWS
        return state

    def restart(self) -> Array:
        """Begin a new run, and keep the alarms. Sample indices continue from the previous run.

        Returns:
            The predicted state (n,) for the first sample of the new run.
        """
        self._end_block(is_run_over=True)
        self._detector.restart()
        return super().reset()

    @property
    def alarms(self) -> list[Alarm]:
        """The last 1,000 alarms: `.sample`, the estimated `.onset` of the change, and the `.cause`."""
        self._inspect_pending_rows()
        return self._detector.alarms

    @property
    def is_alarmed(self) -> bool:
        """Whether the last alarm is still active."""
        self._inspect_pending_rows()
        return self._detector.is_alarmed

    @override
    def _end_sample(self, input_std: Array | None) -> bool:
        index = self._row_count
        self._rows[index] = self._previous
        self._row_count = index + 1
        if input_std is not None:
            self._input_std[index] = input_std
            if self._missing is not None:
                self._rows[index, self._y][self._missing] = np.nan
        if self._row_count < self._block_size:
            return False
        self._end_block()
        return True

    def _end_block(self, *, is_run_over: bool = False) -> None:
        """Inspect the rest of the block, and start an empty one."""
        self._inspect_pending_rows()
        self._row_count = 0
        self._inspected_count = 0
        self._input_std[:] = 0.0

    def _inspect_pending_rows(self) -> None:
        """Inspect the rows of the block that the detector has not processed yet."""
        if self._inspected_count < self._row_count:
            rows = slice(self._inspected_count, self._row_count)
            self._inspected_count = self._row_count
            self._inspect_rows(self._rows[rows, self._u], self._input_std[rows], self._rows[rows, self._y])

    def _inspect_rows(self, u: Array, input_std: Array, y: Array) -> None:
        """Pass the inputs at the taps (T, k), their errors (T, k) and the outputs (T, m) to the detector."""
        self._detector.inspect(u - self._tap_offset, input_std, y)


@functools.cache
def _compile_kernels() -> None:
    """Run each kernel once, so that no step of a running loop waits for numba."""
    model = InnovationModel(0.5, 1.0, 1.0, 0.0, 0.1)
    signal = np.array([[0.0], [np.nan]])
    ModelTracker(model).step(signal[1], signal[1])
    ChangeDetector(model, 1).inspect(np.zeros((1, 1)), np.zeros((0, 1)), np.zeros((1, 1)))
    model.estimate(Trajectory(signal, signal))
    propagate_batch(np.zeros((1, 1)), np.zeros((1, 1, 1)))
