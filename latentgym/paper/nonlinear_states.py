"""The paper's largest open question: on a nonlinear plant, is the learned state the true one?"""

from typing import Any

import gymnasium as gym
import numpy as np
import pandas as pd

from latentgym.core.runtime import import_optional
from latentgym.envs.hiding import HideObservations
from latentgym.estimators.learned_kalman import LearnedKalman
from latentgym.estimators.nonlinear_kalman import NonlinearKalman
from latentgym.evaluation.state_recovery import StateRecovery, score_state_recovery
from latentgym.paper.protocol import Protocol, Result
from latentgym.reporting.layout import add_legend, make_grid
from latentgym.rollout.collector import collect_episodes

STEPS = 5000
SENSOR_NOISE = 0.01
WARM_UP_ROWS = 10
# The hidden entries of each observation, and the velocities among them. Reacher's others locate its target.
ENVS = {
    "Pendulum-v1": ([2], [2]),
    "Acrobot-v1": ([4, 5], [4, 5]),
    "Reacher-v5": ([4, 5, 6, 7, 8, 9], [6, 7]),
}


def run_nonlinear_experiment(protocol: Protocol) -> Result:
    """Probe the states of the linear and the nonlinear filter for velocities that they never saw."""
    import_optional("mujoco", "examples")
    rows = []
    for name, (hidden, velocities) in ENVS.items():
        env = HideObservations(gym.make(name), hidden, SENSOR_NOISE)
        episode_count = STEPS // (gym.spec(name).max_episode_steps or STEPS)
        for seed in range(protocol.seeds or 1):
            training_runs = collect_episodes(env, episode_count, 2 * seed)
            test_runs: Any = collect_episodes(env, episode_count, 2 * seed + 1)
            states = np.vstack([run.x[WARM_UP_ROWS:, velocities] for run in test_runs])
            for estimator in (LearnedKalman(), NonlinearKalman(seed=seed)):
                estimator.fit(training_runs)
                features = np.vstack([estimator.estimate(run)[WARM_UP_ROWS:] for run in test_runs])
                scores = score_state_recovery(features, states)._asdict()
                rows.append(
                    {
                        "env": name,
                        "estimator": type(estimator).__name__,
                        "is_network": getattr(estimator, "is_nonlinear", False),
                    }
                    | scores
                )

    table = pd.DataFrame(rows).groupby(["env", "estimator"], sort=False).median().reset_index()
    figure, axes = make_grid(1, len(ENVS), height=2.8, sharey=True)
    for ax, name in zip(axes[0], ENVS, strict=True):
        scores_by_estimator = table[table["env"] == name].set_index("estimator")[list(StateRecovery._fields)]
        scores_by_estimator.plot.bar(ax=ax, rot=0, legend=False)
        ax.set(title=name, xlabel="", ylabel="R² of the hidden velocities", ylim=(0, 1))
    add_legend(figure, axes[0, 0])
    return Result("Hidden velocities from the learned state, on held-out episodes", table, figure)
