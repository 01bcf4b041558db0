"""One interface for everything that can choose actions during a rollout."""

from typing import Any

import numpy as np

from latentgym.control.base import ModelController
from latentgym.core.validation import Array
from latentgym.statespace.regulator import LinearLaw


class LawPolicy:
    """A controller that evaluates a `LinearLaw` sample by sample."""

    def __init__(self, law: LinearLaw) -> None:
        self.law = law
        self._state_size = len(law.update)
        self.reset()

    def reset(self) -> None:
        """Set the state of the law to zero."""
        self._signal = np.zeros(self.law.action.shape[1])  # (state, y, 1)
        self._signal[-1] = 1.0

    def get_law_state(self) -> Array:
        """Return the state of the law for the next sample."""
        return self._signal[: self._state_size]

    def act(self, y: Array) -> Array:
        """Return the action (p,) for the measurement `y` (m,)."""
        self._signal[self._state_size : -1] = y
        return self.law.action @ self._signal

    def applied(self, u: Array) -> None:
        """Advance the state of the law with the applied input `u` (p,)."""
        self._signal[: self._state_size] = self.law.update @ self._signal + self.law.from_applied @ u


class Policy:
    """An adapter for a controller with `act`, a Stable-Baselines3 model with `predict`, or a plain callable.

    Attributes:
        law: the policy as matrices, if it is linear; otherwise None.
    """

    def __init__(self, policy: Any, input_count: int, output_count: int) -> None:
        if not (hasattr(policy, "act") or hasattr(policy, "action_space") or callable(policy)):
            raise ValueError(
                "policy must be a callable, a controller such as lg.LQG(estimator), or a Stable-Baselines3 "
                f"model, not {type(policy).__name__}."
            )
        self._policy = policy
        self._recurrent_state: Any = None
        law = getattr(policy, "law", None)
        self.law = law if isinstance(law, LinearLaw) else None
        if self.law is not None:
            _check_law_sizes(self.law, input_count, output_count)

    def reset(self) -> None:
        """Start a new episode. An adaptive controller keeps its learned model."""
        self._recurrent_state = None
        if isinstance(self._policy, ModelController) and self._policy.tracker:
            self._policy.restart()
        elif hasattr(self._policy, "reset"):
            self._policy.reset()

    def get_law_state(self) -> Array | None:
        """Return the state from which `law` continues this policy exactly, or None if it does not yet."""
        return None if self.law is None else self._policy.get_law_state()

    def act(self, observation: Any, flat_observation: Array) -> Any:
        """Return the action for the env's `observation`, which is `flat_observation` (m,) as a vector."""
        if hasattr(self._policy, "act"):
            # A controller that is built on a model takes vectors; any other takes samples of the observation space.
            is_model_based = hasattr(self._policy, "law") or hasattr(self._policy, "model")
            return self._policy.act(flat_observation if is_model_based else observation)
        if hasattr(self._policy, "predict"):
            return self._predict_action(observation)
        return self._policy(observation)

    def report_applied(self, u: Array) -> None:
        """Pass the applied input `u` (p,) to a policy that has an `applied` method."""
        if hasattr(self._policy, "applied"):
            self._policy.applied(u)

    def _predict_action(self, observation: Any) -> Any:
        """Return the deterministic action of a Stable-Baselines3 model, and keep its recurrent state."""
        model = self._policy
        # `predict` does not apply the VecNormalize under which the model was trained.
        normalizer = model.get_vec_normalize_env() if hasattr(model, "get_vec_normalize_env") else None
        if normalizer is not None:
            observation = normalizer.normalize_obs(observation)
        is_episode_start = np.array([self._recurrent_state is None])
        action, self._recurrent_state = model.predict(
            observation, state=self._recurrent_state, episode_start=is_episode_start, deterministic=True
        )
        return action


def _check_law_sizes(law: LinearLaw, input_count: int, output_count: int) -> None:
    """Raise ValueError unless `law` has the env's numbers of inputs and outputs."""
    law_input_count, signal_size = law.action.shape
    law_output_count = signal_size - len(law.update) - 1
    if (law_input_count, law_output_count) != (input_count, output_count):
        raise ValueError(
            f"The controller is for {law_input_count} input(s) and {law_output_count} output(s), but the env "
            f"has {input_count} and {output_count}."
        )
