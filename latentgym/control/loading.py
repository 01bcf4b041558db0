"""`lg.load`: opens saved trajectories, estimators, trackers and controllers."""

from typing import cast

from latentgym.control.base import ModelController
from latentgym.control.design import ControlProblem, design_regulator
from latentgym.control.following import make_follower
from latentgym.control.lqg import LQG
from latentgym.control.mpc import MPC
from latentgym.control.robustness import MIN_STABLE_SHARE, CheckedDesign
from latentgym.core.archive import report_corruption
from latentgym.core.files import PathLike
from latentgym.core.validation import as_choice
from latentgym.data.trajectory import Trajectory
from latentgym.estimators.adaptive_kalman import AdaptiveKalman
from latentgym.estimators.base import Estimator, Tracker
from latentgym.estimators.loading import restore_estimator
from latentgym.persistence.schema import SavedController, SavedEstimator, SavedTracker, load_content
from latentgym.statespace.regulator import Cost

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
    """The constructor is bypassed, as the design was chosen with an uncertainty that the file does not hold."""
    controller: ModelController = object.__new__(CONTROLLERS[as_choice(saved.name.lower(), "controller", CONTROLLERS)])
    problem = ControlProblem(
        saved.model, saved.manipulated, Cost(*saved.cost), saved.output_weight, saved.input_weight, saved.rate_weight,
        saved.setpoint is not None, saved.correction_gain,
    )  # fmt: skip
    settings, follower = dict(saved.settings), None
    if following := settings.pop("follower", None):
        follower = make_follower(**following | {"estimator": restore_estimator(following["estimator"], path)})
    vars(controller).update(settings, action_bounds=saved.action_bounds)
    design = design_regulator(problem, saved.input_scale)
    controller.start(
        problem,
        CheckedDesign(
            design, saved.adaptation, saved.stability_probability, not saved.stability_probability < MIN_STABLE_SHARE
        ),
        saved.setpoint,
        follower,
    )
    return controller
