"""The data container."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any

import numpy as np

from latentgym.core.archive import Record, write_archive
from latentgym.core.files import PathLike
from latentgym.core.limits import MAX_CHANNELS
from latentgym.core.validation import Array, as_choice, as_optional_flag, as_positive, as_signal, require_value_count
from latentgym.data.channels import as_channel_names, reorder_channels
from latentgym.data.time_units import TIME_UNITS

# The saved fields. Changing them requires a migration in `latentgym.persistence.migrations`.
TRAJECTORY_FIELDS = ("u", "y", "x", "dt", "input_names", "output_names", "strictly_proper", "time_unit")


@dataclass(frozen=True, eq=False, init=False, repr=False)
class Trajectory:
    """One unbroken run: row t holds `y[t]` and the `u[t]` applied after seeing it. NaN means missing.

    Each argument becomes the attribute of the same name. A flat array is one channel. `len(data)` is T, and a
    slice such as `data[:1000]` is a Trajectory.

    Attributes:
        u: (T, p) the inputs. Pass None for output-only data.
        y: (T, m) the outputs.
        x: (T, n) the true state, or None if it is not known.
        dt: the sample time in seconds, or None.
        input_names: p distinct names; by default the pandas columns of `u`, or u1, u2, ...
        output_names: m distinct names, likewise.
        strictly_proper: whether `y[t]` was measured before `u[t]` was applied, so that D = 0. `lg.collect` sets it.
        time_unit: in which summaries and plots show times: "ms", "s", "min", "h", ... `lg.read` sets it.

    Raises:
        ValueError: if `y` is empty, the signals differ in length or hold infinite values, or a size limit is exceeded.

    Examples:
        >>> import numpy as np
        >>> import latentgym as lg
        >>> data = lg.Trajectory(u=np.ones(100), y=np.zeros((100, 2)), dt=0.5, input_names=["valve"])
        >>> data[:10]
        Trajectory(10 samples, inputs=('valve',), outputs=('y1', 'y2'))
    """

    u: Array
    y: Array
    x: Array | None
    dt: float | None
    input_names: tuple[str, ...]
    output_names: tuple[str, ...]
    strictly_proper: bool
    time_unit: str

    def __init__(
        self,
        u: Any = None,
        y: Any = None,
        x: Any = None,
        dt: float | None = None,
        *,
        input_names: Sequence[str] | None = None,
        output_names: Sequence[str] | None = None,
        strictly_proper: bool = False,
        time_unit: str = "s",
    ) -> None:
        require_value_count(sum(prod(getattr(each, "shape", (0,))) for each in (u, y)), "The trajectory")
        outputs = as_signal(y, "y")
        inputs = np.zeros((len(outputs), 0)) if u is None else as_signal(u, "u")
        states = None if x is None else as_signal(x, "x")
        for name, signal in (("u", inputs), ("x", states)):
            if signal is not None and len(signal) != len(outputs):
                raise ValueError(
                    f"{name} has shape {signal.shape} and y has {outputs.shape}, but both need one row "
                    "per sample: time is axis 0."
                )
        if not outputs.size:
            raise ValueError(f"y is empty, with shape {outputs.shape}.")
        if inputs.shape[1] + outputs.shape[1] > MAX_CHANNELS:
            raise ValueError(
                f"u and y have shapes {inputs.shape} and {outputs.shape}, past the limit of {MAX_CHANNELS} "
                "channels. Note that time is axis 0: transpose data that has one row per channel."
            )
        vars(self).update(
            u=inputs,
            y=outputs,
            x=states,
            dt=None if dt is None else as_positive(dt, "dt"),
            input_names=as_channel_names(input_names, "u", inputs.shape[1], u),
            output_names=as_channel_names(output_names, "y", outputs.shape[1], y),
            strictly_proper=bool(as_optional_flag(strictly_proper, "strictly_proper")),
            time_unit=as_choice(time_unit, "time_unit", tuple(TIME_UNITS)),
        )

    def __len__(self) -> int:
        return len(self.y)

    def __getitem__(self, rows: slice) -> Trajectory:
        """Return a segment of the run, such as `data[:1000]`."""
        if not isinstance(rows, slice) or rows.step not in (None, 1):
            raise TypeError("A Trajectory takes only plain slices, such as data[:1000].")
        return replace(self, u=self.u[rows], y=self.y[rows], x=None if self.x is None else self.x[rows])

    def __repr__(self) -> str:
        return f"Trajectory({len(self)} samples, inputs={self.input_names}, outputs={self.output_names})"

    def select(self, input_names: Sequence[str], output_names: Sequence[str]) -> tuple[Array, Array]:
        """Return the signals with their columns in a given order; by position if no name is shared.

        Args:
            input_names: the p inputs, in the expected order.
            output_names: the m outputs, likewise.

        Returns:
            `u` (T, p) and `y` (T, m).

        Raises:
            ValueError: if the number of channels differs, or the names match only in part and in another order.
        """
        return (
            reorder_channels(self.u, self.input_names, input_names, "input"),
            reorder_channels(self.y, self.output_names, output_names, "output"),
        )

    def save(self, path: PathLike) -> None:
        """Write an .npz file that `lg.load` and `lg.read` give back exactly.

        Args:
            path: the file, which is replaced atomically.

        Raises:
            ValueError: if `path` is not a regular file in an existing directory.
        """
        write_archive(path, Record("Trajectory", {name: getattr(self, name) for name in TRAJECTORY_FIELDS}))


def as_runs(data: Any) -> list[Trajectory]:
    """Return a Trajectory or a list of them as a list with the same channels in the same order."""
    runs = list(data) if isinstance(data, list | tuple) else [data]
    if not runs or not all(isinstance(run, Trajectory) for run in runs):
        raise ValueError("Expected a Trajectory or a non-empty list of them; use lg.Trajectory(u=u, y=y).")
    times = [run.dt for run in runs if run.dt is not None]
    if times and max(times) > 1.02 * min(times):
        raise ValueError(f"The runs have different sample times, {min(times):g} and {max(times):g}.")
    names = runs[0].input_names, runs[0].output_names
    for index, run in enumerate(runs):
        if (run.input_names, run.output_names) != names:
            u, y = run.select(*names)
            runs[index] = replace(run, u=u, y=y, input_names=names[0], output_names=names[1])
    return runs
