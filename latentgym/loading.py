"""`lg.load`: opens saved trajectories, estimators, trackers and controllers."""

from typing import cast

from latentgym.control.base import ModelController
from latentgym.control.following import make_follower
from latentgym.control.lqg import LQG
from latentgym.control.mpc import MPC
from latentgym.core.archive import report_corruption
from latentgym.core.files import PathLike
from latentgym.core.validation import as_choice
from latentgym.data.trajectory import Trajectory
from latentgym.estimators.adaptive_kalman import AdaptiveKalman
from latentgym.estimators.base import Estimator, Tracker
from latentgym.estimators.loading import restore_estimator
from latentgym.persistence.schema import SavedController, SavedEstimator, SavedTracker, load_content

CONTROLLERS: dict[str, type[LQG | MPC]] = {"lqg": LQG, "mpc": MPC}


def load(path: PathLike) -> Estimator | Trajectory | ModelController | Tracker:
    """Return what `save` wrote. A file never causes an import, or runs any code."""
    match content := load_content(path):
        case Trajectory():
            return content
        case SavedEstimator():
            return restore_estimator(content, path)
        case SavedController():
            return _restore_controller(content, path)
        case SavedTracker():
            return _restore_tracker(content, path)
    raise ValueError(f"{path} holds a {type(content).__name__}, not an estimator, a controller or a Trajectory.")


def _restore_tracker(saved: SavedTracker, path: PathLike) -> Tracker:
    estimator = restore_estimator(saved.estimator, path)
    with report_corruption(path):
        tracker = cast(AdaptiveKalman, estimator).online()
        tracker.set_running_state(saved.state)
    return tracker


def _restore_controller(saved: SavedController, path: PathLike) -> ModelController:
    follower = None
    if saved.follower is not None:
        estimator = restore_estimator(saved.follower["estimator"], path)
        follower = make_follower(estimator, saved.follower["excitation"], saved.follower["seed"])
    return CONTROLLERS[as_choice(saved.name.lower(), "controller", CONTROLLERS)].from_saved(saved, follower)
