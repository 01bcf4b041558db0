"""The record types of saved files.

The format does not follow the classes: each record's fields are listed here, and those of a tracker's running state in
the `saved_fields` of each `Resumable`. To add or rename one, raise `FORMAT_VERSION`, add a migration from the previous
version to `migrations.py`, and add fixtures under `tests/fixtures/`.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

from latentgym.core.archive import Record, decode_archive, open_arrays, write_archive
from latentgym.core.files import PathLike
from latentgym.core.validation import Array, Mask
from latentgym.data.trajectory import TRAJECTORY_FIELDS, Trajectory
from latentgym.identification import CandidateSummary, ChannelTransform, FitDiagnostics, Realization, ResidualTests
from latentgym.nonlinear.fitting import NonlinearGain
from latentgym.nonlinear.model import NonlinearModel
from latentgym.nonlinear.network import Network
from latentgym.nonlinear.record import Scaling
from latentgym.online.learner import Learner
from latentgym.online.moments import OnlineMoments
from latentgym.online.update import OnlineFit, OnlineLimits
from latentgym.persistence.migrations import migrate_record
from latentgym.statespace.basis import StateBasis
from latentgym.statespace.checks import ModelChecks
from latentgym.statespace.delays import Taps
from latentgym.statespace.load_filter import LoadFilter
from latentgym.statespace.model import InnovationModel
from latentgym.statespace.square_root_filter import ExcessCovariance
from latentgym.statespace.system import LinearSystem
from latentgym.statespace.uncertainty import Alternative, ModelError, ModelUncertainty
from latentgym.statespace.window_filter import WindowFilter


@dataclass(frozen=True)
class SavedEstimator:
    """An estimator's class name, constructor arguments and learned attributes."""

    name: str
    settings: dict[str, Any]
    learned: dict[str, Any]


@dataclass(frozen=True)
class SavedController:
    """A controller's class name, its specification, the chosen design, and the attributes of its class."""

    name: str
    model: InnovationModel
    uncertainty: ModelUncertainty | None
    manipulated: Mask
    weights: tuple[Array, ...]
    from_zero: bool
    adaptation: float | None
    cost: tuple[Array, ...] | None
    correction_gain: Array | None
    input_scale: float
    load_filter: LoadFilter | None
    stability_probability: float
    setpoint: Array | None
    action_bounds: tuple[Array, ...]
    follower: dict[str, Any] | None
    settings: dict[str, Any]


@dataclass(frozen=True)
class SavedTracker:
    """An adaptive tracker's estimator, and its running state, whose keys are those of `Resumable.saved_fields`."""

    estimator: SavedEstimator
    state: dict[str, Any]


@dataclass(frozen=True)
class SavedNonlinearController:
    """The model of a `NonlinearMPC`, and its other arguments."""

    model: NonlinearModel
    settings: dict[str, Any]


class RecordType(NamedTuple):
    """A class that may be saved.

    Attributes:
        kind: The class.
        fields: The names of its saved fields, separated by spaces. Each is an attribute and a constructor argument.
    """

    kind: type
    fields: str


_INPUT_MODEL = "input_delays input_std input_correlation"
SCHEMA = {
    "SavedEstimator": RecordType(SavedEstimator, "name settings learned"),
    "SavedController": RecordType(
        SavedController,
        "name model uncertainty manipulated weights from_zero adaptation cost correction_gain input_scale load_filter "
        "stability_probability setpoint action_bounds follower settings",
    ),
    "LoadFilter": RecordType(LoadFilter, "adaptation gain innovation_cov"),
    "SavedTracker": RecordType(SavedTracker, "estimator state"),
    "Learner": RecordType(Learner, "fit transform basis realization minimal_model model sample_count"),
    "OnlineFit": RecordType(
        OnlineFit,
        "limits recent moments model outdated outdated_root is_changed updated_count reviewed_count "
        "stage stage_count challengers has_block_means gain_std",
    ),
    "OnlineLimits": RecordType(OnlineLimits, "min_order max_order may_shift has_feedback resolution ridge"),
    "OnlineMoments": RecordType(OnlineMoments, "factor count lags p m redundancy lag_state"),
    "Realization": RecordType(Realization, "matrix order feedthrough origin plant_order"),
    "ChannelTransform": RecordType(
        ChannelTransform, "input_names output_names dt mean scale kept to_user notes time_unit"
    ),
    "StateBasis": RecordType(StateBasis, "whitening responses rest_response u_offset"),
    "ExcessCovariance": RecordType(ExcessCovariance, "factors counts"),
    "Trajectory": RecordType(Trajectory, " ".join(TRAJECTORY_FIELDS)),
    "LinearSystem": RecordType(LinearSystem, "A B C W V S D dt"),
    "InnovationModel": RecordType(
        InnovationModel,
        "A B C D K innovation_cov u_offset y_offset drift dt input_names output_names initial_mean "
        f"initial_excess_cov {_INPUT_MODEL} input_taps time_unit",
    ),
    "NonlinearModel": RecordType(
        NonlinearModel,
        "network scaling feedthrough input_range innovation_cov forecast_errors input_names output_names dt "
        "time_unit fallback",
    ),
    "Network": RecordType(Network, "M W1 W2 K state_limits signal_ranges"),
    "Scaling": RecordType(Scaling, "means scales taps"),
    "NonlinearGain": RecordType(NonlinearGain, "error_ratios candidate_count"),
    "SavedNonlinearController": RecordType(SavedNonlinearController, "model settings"),
    "Taps": RecordType(Taps, "channels lags"),
    "WindowFilter": RecordType(WindowFilter, f"encoder center readout innovation_cov {_INPUT_MODEL}"),
    "ModelUncertainty": RecordType(
        ModelUncertainty, "left right root alternatives unidentified_inputs checks model_error"
    ),
    "Alternative": RecordType(Alternative, "model weight uncertainty"),
    "ModelChecks": RecordType(
        ModelChecks,
        "whiteness_p_value input_p_value nonlinearity_p_value nonlinear_share change_sample persistence_ratios "
        "held_out_ratios step_sizes ambiguous_inputs feedback_inputs confounded_inputs periodic_inputs",
    ),
    "ModelError": RecordType(ModelError, "poles mean root to_outputs"),
    "FitDiagnostics": RecordType(
        FitDiagnostics,
        "sample_count run_count history max_lag orders order_scores singular_values feedthrough intercept feedback "
        "status method outlier_count residuals candidates dead_time dead_time_std warnings",
    ),
    "CandidateSummary": RecordType(
        CandidateSummary, "method order is_stable parameter_count log_likelihood errors reason"
    ),
    "ResidualTests": RecordType(
        ResidualTests, "sample_count autocorrelation input_correlation whiteness_p_value input_p_value"
    ),
}
_TYPE_NAMES = {record_type.kind: name for name, record_type in SCHEMA.items()}


def _to_record(value: object) -> Record | None:
    """Return the record of `value`, or None if its type is not in `SCHEMA`."""
    if (name := _TYPE_NAMES.get(type(value))) is None:
        return None
    return Record(name, {field: getattr(value, field) for field in SCHEMA[name].fields.split()})


def from_record(record: Record, version: int) -> object:
    """Migrate and build a record. No type outside `SCHEMA` is ever built."""
    record = migrate_record(record, version)
    kind, fields = SCHEMA[record.type]
    return kind(**{field: record.fields[field] for field in fields.split()})


def save_content(path: PathLike, content: object) -> None:
    """Write `content` to an .npz file in the current format."""
    write_archive(path, content, _to_record)


def load_content(path: PathLike) -> object:
    """Return the content of a file of any format version, migrated to the current one."""
    with open_arrays(path) as arrays:
        return decode_archive(arrays, path, from_record)
