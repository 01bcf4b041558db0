"""A running filter that reports when the plant departs from its model."""

import functools
from typing import ClassVar

import numpy as np

from latentgym.core.recursion import propagate_batch
from latentgym.core.validation import Array
from latentgym.data.trajectory import Trajectory
from latentgym.estimators.tracker import ModelTracker
from latentgym.statespace.change_detection import Alarm, ChangeDetector, Inspection
from latentgym.statespace.model import InnovationModel

BLOCK_ROWS = 128


class MonitoredTracker(ModelTracker):
    """`alarms` and `is_alarmed` cover every sample up to the last `advance`. They do not affect the filter.

    Samples are inspected in blocks, or when either is read.
    """

    running: ClassVar[tuple[str, ...]] = (
        *ModelTracker.running, "_detector", "_rows", "_input_std", "_row_count", "_inspected_count", "_block_rows",
    )  # fmt: skip

    def __init__(self, model: InnovationModel, sample_count: float) -> None:
        self._sample_count = sample_count
        _compile_kernels()
        super().__init__(model)

    def reset(self) -> Array:
        state, self._detector = super().reset(), ChangeDetector(self.model, self._sample_count)
        self._rows = np.zeros((BLOCK_ROWS, len(self._signal)))
        self._input_std = np.zeros((BLOCK_ROWS, len(self._tap_offset)))
        self._row_count, self._inspected_count, self._block_rows = 0, 0, BLOCK_ROWS
        return state

    def restart(self) -> Array:
        """Begin a new run, and keep the alarms. Their sample numbers go on counting."""
        self._end_block(is_run_over=True)
        self._detector.restart()
        return super().reset()

    @property
    def alarms(self) -> list[Alarm]:
        """The last 1,000 alarms: `.sample`, the estimated `.onset` of the change, and the `.cause`."""
        self._inspect()
        return self._detector.alarms

    @property
    def is_alarmed(self) -> bool:
        """Whether the evidence for the last alarm lasts."""
        self._inspect()
        return self._detector.is_alarmed

    def _end_sample(self, input_std: Array | None) -> bool:
        index = self._row_count
        self._rows[index], self._row_count = self._previous, index + 1
        if input_std is not None:
            self._input_std[index] = input_std
            if self._missing is not None:
                self._rows[index, self._y][self._missing] = np.nan
        if is_full := index + 1 >= self._block_rows:
            self._end_block()
        return is_full

    def _end_block(self, is_run_over: bool = False) -> None:
        self._inspect()
        self._row_count = self._inspected_count = 0
        self._input_std[:] = 0.0

    def _inspect(self) -> None:
        rows, self._inspected_count = slice(self._inspected_count, self._row_count), self._row_count
        if rows.start < rows.stop:
            self._take_rows(self._rows[rows, self._u], self._input_std[rows], self._rows[rows, self._y])

    def _take_rows(self, u: Array, input_std: Array, y: Array, may_alarm: bool = True) -> Inspection:
        return self._detector.inspect(u - self._tap_offset, input_std, y, may_alarm)


@functools.cache
def _compile_kernels() -> None:
    """Run each kernel once, so that no step of a running loop waits for numba."""
    model, signal = InnovationModel(0.5, 1.0, 1.0, 0.0, 0.1), np.array([[0.0], [np.nan]])
    ModelTracker(model).step(signal[1], signal[1])
    ChangeDetector(model, 1).inspect(0 * signal[:1], signal[:0], signal[:1])
    model.estimate(Trajectory(signal, signal))
    propagate_batch(np.zeros((1, 1)), np.zeros((1, 1, 1)))
