"""The public names."""

from latentgym.comparisons.accuracy import compare
from latentgym.comparisons.control import compare_control
from latentgym.comparisons.logs import validate_estimator
from latentgym.comparisons.online import compare_online
from latentgym.control.base import Controller
from latentgym.control.export import export_c
from latentgym.control.lqg import LQG
from latentgym.control.mpc import MPC
from latentgym.control.vector_wrapper import VectorEstimatedState
from latentgym.control.wrapper import EstimatedState
from latentgym.core.riccati import NotStabilisableError
from latentgym.data.trajectory import Trajectory
from latentgym.envs.controlgym_plants import from_controlgym
from latentgym.envs.hiding import HideObservations
from latentgym.envs.linear_env import LinearEnv
from latentgym.estimators.adaptive_kalman import AdaptiveKalman
from latentgym.estimators.base import Estimator, Tracker
from latentgym.estimators.ho_kalman import HoKalman
from latentgym.estimators.kalman import Kalman
from latentgym.estimators.learned_kalman import LearnedKalman
from latentgym.estimators.nonlinear_kalman import NonlinearKalman
from latentgym.estimators.registry import list_estimators, make_estimator, register_estimator
from latentgym.estimators.sequence.estimator import SequenceEstimator
from latentgym.estimators.state_space import StateSpaceEstimator
from latentgym.estimators.two_layer.estimator import TwoLayerAR, UntrainedAR
from latentgym.evaluation.conformance import ContractError, check_estimator
from latentgym.evaluation.probes import probe_states
from latentgym.evaluation.sweeps import sweep
from latentgym.evaluation.trial import Trial
from latentgym.io.reader import read
from latentgym.loading import load
from latentgym.rollout.collector import DivergedError, collect, collect_episodes
from latentgym.statespace.model import InnovationModel
from latentgym.statespace.system import LinearSystem
lazy from latentgym.reporting.response_plots import plot_frequency_response, plot_horizon_fit, plot_step_response

__all__ = [
    "AdaptiveKalman",
    "ContractError",
    "Controller",
    "DivergedError",
    "EstimatedState",
    "Estimator",
    "HideObservations",
    "HoKalman",
    "InnovationModel",
    "Kalman",
    "LQG",
    "LearnedKalman",
    "LinearEnv",
    "LinearSystem",
    "MPC",
    "NonlinearKalman",
    "NotStabilisableError",
    "SequenceEstimator",
    "StateSpaceEstimator",
    "Tracker",
    "Trajectory",
    "Trial",
    "TwoLayerAR",
    "UntrainedAR",
    "VectorEstimatedState",
    "check_estimator",
    "collect",
    "collect_episodes",
    "compare",
    "compare_control",
    "compare_online",
    "export_c",
    "from_controlgym",
    "list_estimators",
    "load",
    "make_estimator",
    "plot_frequency_response",
    "plot_horizon_fit",
    "plot_step_response",
    "probe_states",
    "read",
    "register_estimator",
    "sweep",
    "validate_estimator",
]
