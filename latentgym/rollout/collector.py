"""Collects trajectories from Gymnasium envs."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from numpy.typing import ArrayLike

from latentgym.control.lqg import LQG
from latentgym.core.limits import MAX_VALUES
from latentgym.core.runtime import limit_blas_threads
from latentgym.core.validation import Array, as_count
from latentgym.data.trajectory import Trajectory
from latentgym.envs.linear_env import LinearEnv
from latentgym.envs.random_system import ResampledEnv
from latentgym.envs.registry import as_env
from latentgym.envs.wrappers import (
    find_sticky_wrapper,
    flatten_sample,
    get_action_bounds,
    get_plain_linear_env,
    get_sample_time,
    get_sizes,
    get_time_limit,
    has_continuous_actions,
    suspend_time_limit,
)
from latentgym.rollout.actions import ActionSelector, make_continuous_selector, make_discrete_selector
from latentgym.rollout.excitation import bind_excitation_options, generate_excitation
from latentgym.rollout.policies import LawPolicy, Policy
from latentgym.statespace.system import LinearSystem

DEFAULT_STEPS = 10_000
MAX_EPISODE_STEPS = 100_000
RANDOM_ACTION_PROBABILITY = 0.25  # of discrete actions under a policy, at scale=1
MAX_STATE_MAGNITUDE = 1e100  # stepping stops here, before the quadratic reward overflows
MAX_OUTPUT_TO_NOISE_RATIO = 1e12  # at this ratio, float64 holds only four digits of the noise
MAX_OUTPUT_GROWTH_RATIO = 1e6
FINAL_SAMPLE_COUNT = 200  # over which the final output magnitude is measured

type StateGetter = Callable[[gym.Env], ArrayLike]


class DivergedError(ValueError):
    """The outputs of a rollout became infinite, or grew until their rounding error approached the noise."""


def collect(
    env: gym.Env | str,
    steps: int | None = None,
    seed: int | None = 0,
    excitation: Any = "gaussian",
    *,
    scale: Any = 1.0,
    feedback: bool = False,
    policy: Any = None,
    record: str | None = None,
    get_state: StateGetter | None = None,
    hold: int | None = None,
    band: tuple[float, float] | None = None,
) -> Trajectory:
    """Reset an env and record one uninterrupted trajectory.

    ```text
    u[t] = clip(policy(y[t]) + scale * excitation[t])
    ```

    Args:
        env: any env, or its name. Spaces other than Box are flattened, so a Discrete action is recorded one-hot.
            The time limit of a linear env with a fixed system is ignored.
        steps: the number of rows; by default 10,000, or the length of an excitation array.
        seed: fixes the env's noise and, on an independent stream, the excitation.
        excitation: "gaussian" (covariance I / p), "prbs", "multisine", "chirp", "ramp", "ramp-sine",
            an array (steps, p), or None. For discrete actions, the default draws them uniformly.
        scale: multiplies the excitation; a number, or one per input. Under a policy with discrete actions,
            `scale` / 4 is the probability of a random action.
        feedback: use the true system's LQG with unit weights as the policy; for a linear env with a fixed system.
        policy: a callable, a controller such as `lg.LQG`, or a Stable-Baselines3 model.
        record: take y from this key of `info`, not from the observation; "measurement" gives the raw
            outputs under `lg.EstimatedState`.
        get_state: a function from the env to its true state (n,); by default `info["state"]` is used.
        hold: the number of samples for which "prbs" holds each sign.
        band: the lowest and the highest frequency of "multisine", in rad/s; in rad/sample without a sample time.

    Returns:
        The trajectory, with `u` (steps, p), `y` (steps, m) and, if the true state is known, `x` (steps, n).
            Row t holds `y[t]` and the input that was applied after it.

    Raises:
        DivergedError: if the outputs diverge.
        ValueError: if an argument is invalid, or the episode ends before `steps` rows.

    Examples:
        >>> import latentgym as lg
        >>> run = lg.collect("random", steps=200, seed=0, excitation="prbs", hold=5)
        >>> run.u.shape, run.y.shape, run.x.shape
        ((200, 2), (200, 3), (200, 4))
    """
    if steps is None:
        steps = len(excitation) if np.ndim(excitation) else DEFAULT_STEPS
    env = as_env(env)
    excitation = bind_excitation_options(excitation, hold=hold, band=band, dt=get_sample_time(env))
    collector = Collector(
        env, excitation=excitation, scale=scale, feedback=feedback, policy=policy, record=record, get_state=get_state
    )
    with suspend_time_limit(env) if collector.system else nullcontext():
        run = collector.run_episode(steps, seed).trajectory
    if len(run) < steps:
        raise ValueError(
            f"The env ended its episode after {len(run)} of {steps} steps. Episodes are never concatenated: "
            "use lg.collect_episodes (--episodes), and fit on the list that it returns."
        )
    return run


def collect_episodes(
    env: gym.Env | str,
    episodes: int,
    seed: int | None = 0,
    excitation: Any = "gaussian",
    *,
    scale: Any = 1.0,
    feedback: bool = False,
    policy: Any = None,
    record: str | None = None,
    max_steps: int | None = None,
    get_state: StateGetter | None = None,
    hold: int | None = None,
    band: tuple[float, float] | None = None,
) -> list[Trajectory]:
    """Record several episodes, each from its own reset. `lg.collect` describes the shared arguments in full.

    Args:
        env: any env, or its name.
        episodes: the number of episodes.
        seed: from which each episode's seed is derived.
        excitation: the name of a signal, an array (T, p) that every episode starts anew, or None.
        scale: multiplies the excitation; a number, or one per input.
        feedback: use the true system's LQG with unit weights as the policy.
        policy: a callable, a controller such as `lg.LQG`, or a Stable-Baselines3 model.
        record: take y from this key of `info`, not from the observation.
        max_steps: the length at which an episode is truncated, if the env has not ended it.
        get_state: a function from the env to its true state (n,).
        hold: the number of samples for which "prbs" holds each sign.
        band: the lowest and the highest frequency of "multisine".

    Returns:
        One trajectory per episode. An estimator's `fit` takes the list.

    Raises:
        DivergedError: if the outputs diverge.
        ValueError: if an argument is invalid, or an episode without a limit does not end within 100,000 steps.

    Examples:
        >>> import latentgym as lg
        >>> [len(run) for run in lg.collect_episodes("Pendulum-v1", episodes=2)]
        [200, 200]
    """
    env = as_env(env)
    excitation = bind_excitation_options(excitation, hold=hold, band=band, dt=get_sample_time(env))
    collector = Collector(
        env, excitation=excitation, scale=scale, feedback=feedback, policy=policy, record=record, get_state=get_state
    )
    results = collector.run_episodes(seed, as_count(episodes, "episodes"), max_steps=max_steps)
    return [episode.trajectory for episode in results]


class Episode(NamedTuple):
    """The result of one rollout from a reset.

    Attributes:
        trajectory: the recorded signals.
        has_ended: whether the env terminated or truncated the episode.
        total_reward: the sum over the steps that went through `env.step`, so without those of a compiled pass.
    """

    trajectory: Trajectory
    has_ended: bool
    total_reward: float


class _Recording(NamedTuple):
    """An `Episode` before validation, with u (T, p), y (T, m), and x (T, n) or None."""

    u: Array
    y: Array
    x: Array | None
    has_ended: bool
    total_reward: float


class Collector:
    """Runs episodes of one env under one excitation and policy. `collect` describes the arguments.

    Attributes:
        env: the env, with its wrappers.
        system: its true system, if it is a `LinearEnv` that keeps one system over all episodes; otherwise None.
    """

    def __init__(
        self,
        env: gym.Env,
        *,
        excitation: Any = "gaussian",
        scale: Any = 1.0,
        feedback: bool = False,
        policy: Any = None,
        record: str | None = None,
        get_state: StateGetter | None = None,
    ) -> None:
        self.env = env
        self.system = _get_fixed_system(env)
        self._excitation = excitation
        self._scale = scale
        self._record_key = record
        self._get_state = get_state
        self._input_count, self._output_count = get_sizes(env)
        self._is_continuous = has_continuous_actions(env)
        self._low, self._high = get_action_bounds(env)
        self._is_limited = bool(np.isfinite([self._low, self._high]).any())

        if not isinstance(feedback, bool | np.bool_):
            raise ValueError(f"feedback must be True or False, not {feedback!r}.")
        if feedback:
            if self.system is None or policy is not None:
                raise ValueError(
                    "feedback=True uses the true system's controller, so it needs one of latentgym's fixed systems "
                    "and no other policy. Elsewhere, pass a stabilising controller as policy."
                )
            policy = LawPolicy(LQG(self.system.steady_filter.model).get_unconstrained_law())
        if not self._is_continuous:
            _check_discrete_excitation(env.action_space, excitation, scale, has_policy=policy is not None)
        self._policy = None if policy is None else Policy(policy, self._input_count, self._output_count)

    def run_episodes(
        self,
        seed: int | None,
        episodes: int | None = None,
        total_steps: int | None = None,
        max_steps: int | None = None,
    ) -> list[Episode]:
        """Return several episodes.

        Args:
            seed: from which each episode's seed is derived.
            episodes: their number.
            total_steps: without `episodes`, the sum of their lengths; the last episode is truncated to fit.
            max_steps: the limit on the length of each.
        """
        limits = [limit for limit in (get_time_limit(self.env), max_steps) if limit is not None]
        if np.ndim(self._excitation):
            limits.append(len(self._excitation))
        step_limit = min(limits, default=None)
        if episodes:
            return [self._run_to_end(step_limit, each) for each in _derive_seeds(seed, episodes)]

        results = []
        remaining_steps = total_steps or 0
        for episode_seed in _derive_seeds(seed, remaining_steps):  # every episode has at least one step
            episode = self.run_episode(min([*limits, remaining_steps]), episode_seed)
            results.append(episode)
            remaining_steps -= len(episode.trajectory)
            if not remaining_steps:
                break
        return results

    @limit_blas_threads
    def run_episode(self, steps: int, seed: int | None) -> Episode:
        """Reset the env with `seed`, and return an episode of up to `steps` rows."""
        state_size = len(self.system.A) if self.system else 0
        row_size = self._input_count + self._output_count + state_size
        steps = as_count(steps, "steps", maximum=MAX_VALUES // row_size)
        seed = None if seed is None else as_count(seed, "seed", minimum=0)
        signal = self._excitation if self._is_continuous else None
        excitation = generate_excitation(signal, self._scale, steps, self._input_count, seed)

        # A linear controller is stepped until its filter is steady, and a compiled pass does the rest.
        linear_env = self._find_compilable_env()
        recording = self._step_env(excitation, seed, stop_when_linear=linear_env is not None)
        stepped_count = len(recording.y)
        if linear_env is not None and stepped_count < steps and not recording.has_ended:
            recording = self._append_compiled_steps(recording, linear_env, excitation[stepped_count:])

        self._check_divergence(recording)
        trajectory = Trajectory(
            u=recording.u, y=recording.y, x=recording.x, dt=get_sample_time(self.env), strictly_proper=True
        )
        return Episode(trajectory, recording.has_ended, recording.total_reward)

    def _run_to_end(self, step_limit: int | None, seed: int) -> Episode:
        """Return an episode that the env or `step_limit` ended."""
        if step_limit is not None:
            return self.run_episode(step_limit, seed)
        episode = self.run_episode(MAX_EPISODE_STEPS, seed)
        if not episode.has_ended:
            raise ValueError(f"The episode did not end within {MAX_EPISODE_STEPS:,} steps; give max_steps.")
        return episode

    def _find_compilable_env(self) -> LinearEnv | None:
        """Return the env whose `run_compiled` gives the same rows as stepping, or None if every step is needed."""
        has_clipped_feedback = self._policy is not None and self._is_limited
        if self._record_key or self._get_state or has_clipped_feedback:
            return None
        return get_plain_linear_env(self.env)

    def _step_env(self, excitation: Array, seed: int | None, *, stop_when_linear: bool) -> _Recording:
        """Reset the env and call `step` for each row of `excitation`, until the episode ends.

        Args:
            excitation: (T, p). Each row that is used is overwritten with the applied action.
            seed: of the reset.
            stop_when_linear: stop as soon as a linear law, or no policy at all, gives the remaining actions.
        """
        env = self.env
        policy = self._policy
        sticky_wrapper = find_sticky_wrapper(env)
        observation, info = env.reset(seed=seed)
        if self._record_key and self._record_key not in info:
            raise ValueError(f"record={self._record_key!r} is not in the env's info, which has {list(info)}.")
        has_state = self._get_state is not None or _has_numeric_state(info)
        select_action = self._make_action_selector(seed)
        if policy:
            policy.reset()

        outputs = []
        states = []
        total_reward = 0.0
        has_ended = False
        for row in excitation:
            if stop_when_linear and (policy is None or policy.get_law_state() is not None):
                break
            flat_observation = flatten_sample(env.observation_space, observation)
            if self._record_key:
                outputs.append(np.array(info[self._record_key], dtype=float).ravel())
            else:
                outputs.append(flat_observation.copy())
            if has_state:
                state = self._get_state(env) if self._get_state else info["state"]
                states.append(np.array(state, dtype=float).ravel())
                if self.system and not abs(states[-1][0]) < MAX_STATE_MAGNITUDE:
                    has_ended = True  # `_check_divergence` reports it
                    break

            policy_action = policy.act(observation, flat_observation) if policy else None
            action = select_action(row, policy_action)
            observation, reward, terminated, truncated, info = env.step(action)
            applied_action = sticky_wrapper.last_action if sticky_wrapper else action
            row[:] = flatten_sample(env.action_space, applied_action)
            total_reward += float(reward)
            if policy:
                policy.report_applied(row)
            if terminated or truncated:
                has_ended = True
                break

        u = excitation[: len(outputs)].copy()
        x = np.array(states) if states else None
        return _Recording(u, np.array(outputs), x, has_ended, total_reward)

    def _append_compiled_steps(self, recording: _Recording, env: LinearEnv, excitation: Array) -> _Recording:
        """Return `recording` with one more row for each row of `excitation` (T, p)."""
        if self._is_limited:
            excitation = excitation.clip(self._low, self._high)
        if self._policy:
            u, y, x = env.run_compiled(excitation, self._policy.law, self._policy.get_law_state())
        else:
            u, y, x = env.run_compiled(excitation)
        if recording.x is not None:  # a LinearEnv reports its state, so x is None only if no step was recorded
            u = np.concatenate([recording.u, u])
            y = np.concatenate([recording.y, y])
            x = np.concatenate([recording.x, x])
        return recording._replace(u=u, y=y, x=x)

    def _make_action_selector(self, seed: int | None) -> ActionSelector:
        """Return the selector for the env's action space. `seed` fixes the random discrete actions."""
        space = self.env.action_space
        if self._is_continuous:
            return make_continuous_selector(space, self._low, self._high, has_policy=self._policy is not None)
        if self._policy is None:
            random_probability = 1.0
        elif self._excitation is None:
            random_probability = 0.0
        else:
            random_probability = RANDOM_ACTION_PROBABILITY * np.mean(self._scale)
        return make_discrete_selector(space, random_probability, seed)

    def _check_divergence(self, recording: _Recording) -> None:
        """Raise DivergedError if the outputs grew too large, or the last output or the return is infinite."""
        if self.system is not None and recording.x is not None and not self._get_state:
            _check_output_growth(self.system, recording.x, is_closed_loop=self._policy is not None)
        has_infinite_output = np.isinf(recording.y[-1]).any()
        has_invalid_return = recording.has_ended and not np.isfinite(recording.total_reward)
        if has_infinite_output or has_invalid_return:
            raise DivergedError("Rollout diverged: the env returned an infinite value. Reduce scale, or add a policy.")


def _get_fixed_system(env: gym.Env) -> LinearSystem | None:
    """Return the system of a `LinearEnv` that keeps it over all episodes; otherwise None."""
    base_env = env.unwrapped
    if isinstance(base_env, LinearEnv) and not isinstance(base_env, ResampledEnv):
        return base_env.system
    return None


def _derive_seeds(seed: int | None, count: int) -> Iterator[int]:
    """Return `count` independent seeds. The first ones do not depend on `count`."""
    return map(int, np.random.SeedSequence(seed).generate_state(count))


def _has_numeric_state(info: dict[str, Any]) -> bool:
    """Return whether `info` has a "state" of real numbers or booleans."""
    return "state" in info and np.asarray(info["state"]).dtype.kind in "fiub"


def _check_discrete_excitation(space: gym.Space[Any], excitation: Any, scale: Any, *, has_policy: bool) -> None:
    """Raise ValueError if `excitation` or `scale` has no meaning for the discrete action `space`."""
    is_default = isinstance(excitation, str) and excitation == "gaussian"
    if not has_policy and not (is_default and np.all(np.equal(scale, 1))):
        raise ValueError(f"The actions of {space} are drawn uniformly; leave out excitation and scale.")
    if not is_default and excitation is not None:
        raise ValueError(f"For the actions of {space}, excitation must be the default or None.")


def _check_output_growth(system: LinearSystem, x: Array, *, is_closed_loop: bool) -> None:
    """Raise DivergedError if the outputs of the states `x` (T, n) end far above both the noise and their start."""
    # Growth by many orders of magnitude is monotone, so the first and the last samples suffice.
    initial_count = max(len(x) // 20, 5)
    with np.errstate(over="ignore", invalid="ignore"):
        initial_peak = np.abs(x[:initial_count] @ system.C.T).max()
        final_peak = np.abs(x[-FINAL_SAMPLE_COUNT:] @ system.C.T).max()
    noise_variance = np.trace(system.C @ system.W @ system.C.T + system.V)
    noise_std = np.sqrt(noise_variance) or initial_peak
    # Outputs that are far above the noise from the start indicate low noise, not divergence.
    max_peak = max(MAX_OUTPUT_TO_NOISE_RATIO * noise_std, MAX_OUTPUT_GROWTH_RATIO * initial_peak)
    if np.isfinite(final_peak) and (final_peak <= max_peak or not noise_std):
        return
    if is_closed_loop:
        remedy = "The policy does not stabilise the plant, or the action limit is too tight for it."
    else:
        remedy = "The plant is unstable: collect with feedback=True (--feedback), or take fewer steps."
    raise DivergedError(
        f"Rollout diverged: max output {final_peak:.2g} exceeds "
        f"{MAX_OUTPUT_TO_NOISE_RATIO:.0e} * noise_std ({noise_std:.2g}). {remedy}"
    )
