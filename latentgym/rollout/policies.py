"""One interface for everything that can choose actions during a rollout."""

from typing import Any

import numpy as np

from latentgym.control.base import ModelController
from latentgym.core.validation import Array
from latentgym.statespace.regulator import LinearLaw


class LawPolicy:
    """Steps a `LinearLaw`."""

    def __init__(self, law: LinearLaw) -> None:
        self.law = law
        self.reset()

    def reset(self) -> None:
        self._signal = np.zeros(self.law.action.shape[1])
        self._signal[-1] = 1.0

    def get_law_state(self) -> Array:
        return self._signal[: len(self.law.update)]

    def act(self, y: Array) -> Array:
        self._signal[len(self.law.update) : -1] = y
        return self.law.action @ self._signal

    def applied(self, u: Array) -> None:
        self._signal[: len(self.law.update)] = self.law.update @ self._signal + self.law.from_applied @ u


class Policy:
    """A controller with `act`, a Stable-Baselines3 model with `predict`, or a plain callable."""

    def __init__(self, policy: Any, inputs: int, outputs: int) -> None:
        if not (hasattr(policy, "act") or hasattr(policy, "action_space") or callable(policy)):
            raise ValueError(
                "policy must be a callable, a controller such as lg.LQG(estimator), or a Stable-Baselines3 "
                f"model, not {type(policy).__name__}."
            )
        self._policy = policy
        law = getattr(policy, "law", None)
        self.law = law if isinstance(law, LinearLaw) else None
        if self.law is not None:
            expected = len(self.law.action), self.law.action.shape[1] - len(self.law.update) - 1
            if expected != (inputs, outputs):
                raise ValueError(
                    f"The controller is for {expected[0]} input(s) and {expected[1]} output(s), but the env "
                    f"has {inputs} and {outputs}."
                )

    def reset(self) -> None:
        self._recurrent_state: Any = None
        if isinstance(self._policy, ModelController) and self._policy.tracker:
            self._policy.restart()  # it keeps what it has learned
        elif hasattr(self._policy, "reset"):
            self._policy.reset()

    def get_law_state(self) -> Array | None:
        """Return the state from which `law` continues this policy exactly, or None if it does not yet."""
        return None if self.law is None else self._policy.get_law_state()

    def act(self, observation: Any, y: Array) -> Any:
        """A controller that is built on a model gets `y`, the flattened observation."""
        if hasattr(self._policy, "act"):
            return self._policy.act(
                y if hasattr(self._policy, "law") or hasattr(self._policy, "model") else observation
            )
        if hasattr(self._policy, "predict"):
            normalizer = getattr(self._policy, "get_vec_normalize_env", lambda: None)()
            action, self._recurrent_state = self._policy.predict(
                observation if normalizer is None else normalizer.normalize_obs(observation),
                state=self._recurrent_state,
                episode_start=np.array([self._recurrent_state is None]),
                deterministic=True,
            )
            return action
        return self._policy(observation)

    def report_applied(self, u: Array) -> None:
        """Tell a controller that keeps a state what became of its action."""
        if hasattr(self._policy, "applied"):
            self._policy.applied(u)
