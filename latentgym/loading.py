"""`lg.load`: opens saved trajectories, estimators, trackers and controllers."""

from typing import cast

from latentgym.control.base import ModelController
from latentgym.control.following import make_follower
from latentgym.control.lqg import LQG
from latentgym.control.mpc import MPC
from latentgym.control.nonlinear_mpc import NonlinearMPC
from latentgym.core.archive import report_corruption
from latentgym.core.files import PathLike
from latentgym.core.validation import as_choice
from latentgym.data.trajectory import Trajectory
from latentgym.estimators.adaptive_kalman import AdaptiveKalman
from latentgym.estimators.base import Estimator, Tracker
from latentgym.estimators.loading import restore_estimator
from latentgym.persistence.schema import (
    SavedController,
    SavedEstimator,
    SavedNonlinearController,
    SavedTracker,
    load_content,
)

CONTROLLERS: dict[str, type[LQG | MPC]] = {"lqg": LQG, "mpc": MPC}


def load(path: PathLike) -> Estimator | Trajectory | ModelController | NonlinearMPC | Tracker:
    """Open a file that a `save` method wrote, in this or an earlier version of latentgym.

    The file holds only JSON and plain arrays, so it cannot name a module to import or contain code to run.

    Args:
        path: The .npz file.

    Returns:
        The saved estimator, trajectory, controller or adaptive tracker. A tracker resumes at the same sample.

    Raises:
        ValueError: If the file is missing, damaged or of a newer format, or needs a plugin that is not installed.

    Examples:
        >>> import tempfile
        >>> import numpy as np
        >>> import latentgym as lg
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     lg.Trajectory(np.zeros(5), np.ones(5)).save(f"{directory}/run.npz")
        ...     run = lg.load(f"{directory}/run.npz")
        >>> run.y.shape
        (5, 1)
    """
    match content := load_content(path):
        case Trajectory():
            return content
        case SavedEstimator():
            return restore_estimator(content, path)
        case SavedController():
            return _restore_controller(content, path)
        case SavedNonlinearController():
            return NonlinearMPC.from_saved(content)
        case SavedTracker():
            return _restore_tracker(content, path)
    raise ValueError(f"{path} holds a {type(content).__name__}, not an estimator, a controller or a Trajectory.")


def _restore_tracker(saved: SavedTracker, path: PathLike) -> Tracker:
    """Return the adaptive tracker in `saved`. Error messages name `path`."""
    estimator = restore_estimator(saved.estimator, path)
    with report_corruption(path):
        tracker = cast(AdaptiveKalman, estimator).online()
        tracker.set_running_state(saved.state)
    return tracker


def _restore_controller(saved: SavedController, path: PathLike) -> ModelController:
    """Return the controller in `saved`. Error messages name `path`."""
    follower = None
    if saved.follower is not None:
        estimator = restore_estimator(saved.follower["estimator"], path)
        follower = make_follower(estimator, saved.follower["excitation"], saved.follower["seed"])
    name = as_choice(saved.name.lower(), "controller", CONTROLLERS)
    return CONTROLLERS[name].from_saved(saved, follower)
