"""Collects trajectories from Gymnasium envs."""

import copy
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, NamedTuple, cast

import gymnasium as gym
import numpy as np
from numpy.typing import ArrayLike

from latentgym.control.lqg import LQG
from latentgym.core.limits import MAX_VALUES
from latentgym.core.runtime import limit_blas_threads
from latentgym.core.validation import Array, as_count, as_vector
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
from latentgym.rollout.excitation import generate_excitation, make_excitation_rng, shape_excitation
from latentgym.rollout.policies import LawPolicy, Policy
from latentgym.statespace.system import LinearSystem

DIVERGENCE_RATIO = 1e12  # outputs this many times the noise leave it only four digits
MAX_EPISODE_STEPS = 100_000
RANDOM_ACTION_SHARE = 0.25

type StateGetter = Callable[[gym.Env], ArrayLike]


class DivergedError(ValueError):
    """The outputs of a rollout grew until their rounding error approached the noise."""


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
    """Return one unbroken trajectory of `steps` rows; row t holds y[t] and the u[t] really applied after it.

    Args:
        env: any env, or its name. Other spaces than Box are flattened, so a Discrete action is logged one-hot.
            On our own envs the time limit is ignored.
        steps: 10,000 by default, or the length of an excitation array.
        seed: fixes the env's noise and, on an independent stream, the excitation.
        excitation: "gaussian" (covariance I / p), "prbs", "multisine", "chirp", "ramp", "ramp-sine",
            an array (steps, p), or None. For discrete actions, the default draws them uniformly.
        scale: multiplies the excitation; a number, or one per input. Under a policy with discrete actions,
            `scale` / 4 is the share of random ones.
        feedback: add the excitation to the true system's LQG with unit weights (our envs only).
        policy: add it to a callable, a controller such as `lg.LQG`, or a Stable-Baselines3 model.
        record: take y from this key of `info`, not from the observation; "measurement" gives the raw
            outputs under `lg.EstimatedState`.
        get_state: a function from the env to its true state (n,), for `.x`; by default `info["state"]`.
        hold: the number of samples for which "prbs" holds each sign.
        band: the lowest and the highest frequency of "multisine", in rad/s; in rad/sample without a sample time.
    """
    if steps is None:
        steps = len(excitation) if np.ndim(excitation) else 10_000
    env = as_env(env)
    excitation = shape_excitation(excitation, hold, band, get_sample_time(env))
    collector = Collector(env, excitation, scale, feedback, policy, record, get_state)
    with suspend_time_limit(collector.env) if collector.system else nullcontext():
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
    """Return one Trajectory per episode, each ended by the env or at `max_steps`. See `collect` for the rest."""
    env = as_env(env)
    excitation = shape_excitation(excitation, hold, band, get_sample_time(env))
    collector = Collector(env, excitation, scale, feedback, policy, record, get_state)
    return [
        episode.trajectory
        for episode in collector.run_episodes(seed, as_count(episodes, "episodes"), max_steps=max_steps)
    ]


class Episode(NamedTuple):
    trajectory: Trajectory
    has_ended: bool
    total_reward: float  # of the steps that went through `env.step`


class Collector:
    def __init__(
        self,
        env: gym.Env,
        excitation: Any = "gaussian",
        scale: Any = 1.0,
        feedback: bool = False,
        policy: Any = None,
        record: str | None = None,
        get_state: StateGetter | None = None,
    ) -> None:
        self.env, self.excitation, self.scale, self.record, self.get_state = env, excitation, scale, record, get_state
        self.sizes, self.is_continuous = get_sizes(env), has_continuous_actions(env)
        self.low, self.high = get_action_bounds(env)
        self.is_limited = bool(np.isfinite([self.low, self.high]).any())
        is_fixed = isinstance(env.unwrapped, LinearEnv) and not isinstance(env.unwrapped, ResampledEnv)
        self.system = cast(LinearEnv, env.unwrapped).system if is_fixed else None
        if not isinstance(feedback, bool | np.bool_):
            raise ValueError(f"feedback must be True or False, not {feedback!r}.")
        if feedback:
            if self.system is None or policy is not None:
                raise ValueError(
                    "feedback=True uses the true system's controller, so it needs one of latentgym's fixed systems "
                    "and no other policy. Elsewhere, pass a stabilising controller as policy."
                )
            policy = LawPolicy(LQG(self.system.steady_filter.model).get_unconstrained_law())
        is_random = isinstance(excitation, str) and excitation == "gaussian"
        if not self.is_continuous and policy is None and not (is_random and np.all(np.equal(scale, 1))):
            raise ValueError(f"The actions of {env.action_space} are drawn uniformly; leave out excitation and scale.")
        if not self.is_continuous and not (is_random or excitation is None):
            raise ValueError(f"For the actions of {env.action_space}, excitation must be the default or None.")
        self.policy = None if policy is None else Policy(policy, *self.sizes)

    def run_episodes(
        self,
        seed: int | None,
        episodes: int | None = None,
        total_steps: int | None = None,
        max_steps: int | None = None,
    ) -> list[Episode]:
        """Return that many `episodes`, or else enough for `total_steps`, with the last cut short."""
        limits = [limit for limit in (get_time_limit(self.env), max_steps) if limit is not None]
        if np.ndim(self.excitation):
            limits.append(len(self.excitation))
        results: list[Episode] = []
        remaining = total_steps or 0
        for episode_seed in np.random.SeedSequence(seed).generate_state(episodes or remaining):
            steps = min(limits if episodes else [*limits, remaining], default=MAX_EPISODE_STEPS)
            results.append(self.run_episode(steps, int(episode_seed)))
            if episodes and not (results[-1].has_ended or limits):
                raise ValueError(f"The episode did not end within {MAX_EPISODE_STEPS:,} steps; give max_steps.")
            if not episodes and not (remaining := remaining - len(results[-1].trajectory)):
                break
        return results

    @limit_blas_threads
    def run_episode(self, steps: int, seed: int | None) -> Episode:
        """Return up to `steps` rows from a reset."""
        width = sum(self.sizes) + (len(self.system.A) if self.system else 0)
        steps = as_count(steps, "steps", maximum=MAX_VALUES // width)
        seed = None if seed is None else as_count(seed, "seed", minimum=0)
        u = generate_excitation(self.excitation if self.is_continuous else None, self.scale, steps, self.sizes[0], seed)
        # A linear controller is stepped until its filter is steady, and a compiled pass does the rest.
        core = (
            None
            if self.record or self.get_state or (self.policy and self.is_limited)
            else get_plain_linear_env(self.env)
        )
        y, x, has_ended, total_reward = self._step_through(u, seed, until_linear=core is not None)
        signals = u[: len(y)].copy(), np.array(y), np.array(x) if x else None
        if core is not None and len(y) < steps and not has_ended:
            law = (self.policy.law, self.policy.get_law_state()) if self.policy else ()
            added = u[len(y) :]
            tail = core.run_compiled(added.clip(self.low, self.high) if self.is_limited else added, *law)
            signals = tuple(map(np.concatenate, zip(signals, tail, strict=True))) if y else tail  # type: ignore
        if self.system is not None and signals[2] is not None and not self.get_state:
            _check_growth(self.system, signals[2], closed=self.policy is not None)
        if not np.all(np.abs(signals[1][-1]) != np.inf) or (has_ended and not np.isfinite(total_reward)):
            raise DivergedError("Rollout diverged: the env returned an infinite value. Reduce scale, or add a policy.")
        return Episode(Trajectory(*signals, get_sample_time(self.env), strictly_proper=True), has_ended, total_reward)

    def _step_through(
        self, u: Array, seed: int | None, until_linear: bool
    ) -> tuple[list[Array], list[Array], bool, float]:
        """Overwrite the excitation `u` with the applied actions. Return y, x, whether it ended, and the return."""
        env, policy, sticky = self.env, self.policy, find_sticky_wrapper(self.env)
        observation, info = env.reset(seed=seed)
        if self.record and self.record not in info:
            raise ValueError(f"record={self.record!r} is not in the env's info, which has {list(info)}.")
        has_state = self.get_state or ("state" in info and np.asarray(info["state"]).dtype.kind in "fiub")
        choose_action = self._make_action_chooser(seed)
        if policy:
            policy.reset()
        y, x, total_reward = [], [], 0.0
        for row in u:
            if until_linear and (policy is None or policy.get_law_state() is not None):
                break
            flat = flatten_sample(env.observation_space, observation)
            y.append(np.array(info[self.record], dtype=float).ravel() if self.record else flat.copy())
            if has_state:
                x.append(np.array(self.get_state(env) if self.get_state else info["state"], dtype=float).ravel())
                if self.system and not abs(x[-1][0]) < 1e100:
                    return y, x, True, total_reward  # the growth check reports it, before anything overflows
            action = choose_action(row, policy.act(observation, flat) if policy else None)
            observation, reward, terminated, truncated, info = env.step(action)
            row[:] = flatten_sample(env.action_space, sticky.last_action if sticky else action)
            total_reward += float(reward)
            if policy:
                policy.report_applied(row)
            if terminated or truncated:
                return y, x, True, total_reward
        return y, x, False, total_reward

    def _make_action_chooser(self, seed: int | None) -> Callable[[Array, Any], Any]:
        """Return a function from a row of the excitation and the policy's action, if any, to the env's action."""
        space = self.env.action_space

        def choose_continuous(added: Array, action: Any) -> Array:
            total = added if self.policy is None else added + as_vector(action, "The policy's action", len(added))
            return (
                (total.clip(self.low, self.high) if self.is_limited else total)
                .astype(space.dtype)
                .reshape(space.shape or ())
            )

        if self.is_continuous:
            return choose_continuous
        space, rng = copy.deepcopy(space), make_excitation_rng(seed)
        space.seed(int(rng.integers(2**31)))
        share = (
            1.0 if self.policy is None else RANDOM_ACTION_SHARE * np.mean(self.scale) * (self.excitation is not None)
        )
        return lambda added, action: space.sample() if rng.random() < share else action


def _check_growth(system: LinearSystem, x: Array, closed: bool) -> None:
    # On this scale growth is monotone, so the last samples tell.
    with np.errstate(over="ignore", invalid="ignore"):
        early, late = (np.abs(part @ system.C.T).max() for part in (x[: max(len(x) // 20, 5)], x[-200:]))
    noise = np.sqrt(np.trace(system.C @ system.W @ system.C.T + system.V)) or early
    # Outputs that dwarf the noise from the start belong to a quiet plant, not to a diverging one.
    if np.isfinite(late) and (late <= max(DIVERGENCE_RATIO * noise, 1e6 * early) or not noise):
        return
    remedy = (
        "The policy does not stabilise the plant, or the action limit is too tight for it."
        if closed
        else "The plant is unstable: collect with feedback=True (--feedback), or take fewer steps."
    )
    raise DivergedError(
        f"Rollout diverged: max output {late:.2g} exceeds {DIVERGENCE_RATIO:.0e} * noise_std ({noise:.2g}). {remedy}"
    )
