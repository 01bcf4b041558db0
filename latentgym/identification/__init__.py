"""Learns a linear model from runs, by three methods under one selection rule.

`identify` is the entry point. The methods are the packages `arx`, `state_space` and `box_jenkins`; they share `data`
and `likelihood`, and none calls another. `selection` holds the rule. Other packages import only the names below.
"""

from latentgym.identification.conversion import ModelContext, convert_errors, convert_to_model, make_context
from latentgym.identification.data.dataset import ChannelTransform, Dataset, fill_ranges, find_true_ranges
from latentgym.identification.data.history import MAX_REGRESSORS, find_best_history
from latentgym.identification.data.moments import LaggedMoments, compute_lagged_moments
from latentgym.identification.data.preparation import PreparedData, prepare_data
from latentgym.identification.data.structure import ModelStructure, has_offset, select_structure
from latentgym.identification.diagnostics import HORIZONS, CandidateSummary, FitDiagnostics
from latentgym.identification.hidden_dynamics import fit_encoder_dynamics, fit_hidden_dynamics
from latentgym.identification.likelihood.bounds import stabilize_filter
from latentgym.identification.likelihood.information import exceeds_parameter_limit, invert_information
from latentgym.identification.likelihood.levenberg_marquardt import LinearBounds, Problem, Status, minimize_cost
from latentgym.identification.likelihood.moment_objective import MomentObjective, count_required_lags
from latentgym.identification.likelihood.objective import Evaluation
from latentgym.identification.likelihood.optimizer import MAX_PARAMETERS, FitResult, minimize_prediction_error
from latentgym.identification.likelihood.realization import Realization
from latentgym.identification.likelihood.sample_objective import make_sample_objective
from latentgym.identification.likelihood.work_limit import WorkLimit
from latentgym.identification.options import (
    BOX_JENKINS,
    METHODS,
    STATE_SPACE,
    FeedthroughOption,
    FitOptions,
    PairOption,
)
from latentgym.identification.pipeline import Identification, compute_diagnostics, identify
from latentgym.identification.residuals import FAILURE_LEVEL, ResidualTests, run_residual_tests
from latentgym.identification.state_space.disturbances import decouple_disturbances
from latentgym.identification.state_space.objectives import MIN_SEARCH_LAGS, make_search_objective
from latentgym.identification.state_space.order_search import scan_orders
from latentgym.identification.state_space.subspace import (
    Encoder,
    compute_encoder,
    compute_predictor_hankel,
    compute_state_moments,
    compute_subspace_model,
    make_subspace_builder,
)
from latentgym.identification.uncertainty.estimation import estimate_uncertainty
from latentgym.identification.uncertainty.model_error import filter_through_lags, fit_model_error

__all__ = [
    "BOX_JENKINS",
    "CandidateSummary",
    "ChannelTransform",
    "Dataset",
    "Encoder",
    "Evaluation",
    "FAILURE_LEVEL",
    "FeedthroughOption",
    "FitDiagnostics",
    "FitOptions",
    "FitResult",
    "HORIZONS",
    "Identification",
    "LaggedMoments",
    "LinearBounds",
    "MAX_PARAMETERS",
    "MAX_REGRESSORS",
    "METHODS",
    "MIN_SEARCH_LAGS",
    "ModelContext",
    "ModelStructure",
    "MomentObjective",
    "PairOption",
    "PreparedData",
    "Problem",
    "Realization",
    "ResidualTests",
    "STATE_SPACE",
    "Status",
    "WorkLimit",
    "compute_diagnostics",
    "compute_encoder",
    "compute_lagged_moments",
    "compute_predictor_hankel",
    "compute_state_moments",
    "compute_subspace_model",
    "convert_errors",
    "convert_to_model",
    "count_required_lags",
    "decouple_disturbances",
    "estimate_uncertainty",
    "exceeds_parameter_limit",
    "fill_ranges",
    "filter_through_lags",
    "find_best_history",
    "find_true_ranges",
    "fit_encoder_dynamics",
    "fit_hidden_dynamics",
    "fit_model_error",
    "has_offset",
    "identify",
    "invert_information",
    "make_context",
    "make_sample_objective",
    "make_search_objective",
    "make_subspace_builder",
    "minimize_cost",
    "minimize_prediction_error",
    "prepare_data",
    "run_residual_tests",
    "scan_orders",
    "select_structure",
    "stabilize_filter",
]
