"""Envs and controllers."""

from functools import partial
from unittest import mock

import control
import gymnasium as gym
import numpy as np
from timing import make_random_env

import latentgym as lg
from latentgym.control.projection import Projection
from latentgym.core.runtime import import_optional


def make_step_loop(env, steps):
    action = np.zeros(env.action_space.shape)

    def loop():
        env.reset(seed=0)
        for _ in range(steps):
            env.step(action)

    return loop


def time_envs():
    for plant, steps in (("umv", 1000), ("ac6", 1000), ("cm5", 1000)):
        subject, peer = gym.make(f"latentgym/{plant}-v0"), import_optional("controlgym", "controlgym").make(plant)
        yield f"env.step, {plant}", make_step_loop(subject, steps), {"ControlGym": make_step_loop(peer, steps)}
        yield (
            f"collect 10,000, {plant}",
            lambda subject=subject: lg.collect(subject, 10_000),
            {"ControlGym": make_step_loop(peer, 10_000)},
        )


def make_vector_loop(envs, steps=146):
    """The steps span one block of noise, so each call includes one refill."""
    actions = np.zeros(envs.action_space.shape)
    envs.reset(seed=0)

    def loop():
        for _ in range(steps):
            envs.step(actions)

    return loop


def time_vectors():
    estimator = lg.LearnedKalman().fit(lg.collect("random", 5000))
    wrappers = [partial(lg.EstimatedState, estimator=estimator)]
    for count in (8, 1024):
        make = partial(gym.make_vec, "latentgym/RandomLDS-v0", count)
        yield (
            f"146 steps of {count:,} envs",
            make_vector_loop(make()),
            {"SyncVectorEnv": make_vector_loop(make("sync"))},
        )
        peer = {"SyncVectorEnv": make_vector_loop(make("sync", wrappers=wrappers))}
        yield "the same with the estimator", make_vector_loop(lg.VectorEstimatedState(make(), estimator)), peer
    env = make_random_env(max_episode_steps=200)
    envs = gym.make_vec(env.spec, 256, "sync")
    yield (
        "collect_episodes, 256 of 200",
        partial(lg.collect_episodes, env, 256),
        {"SyncVectorEnv": make_vector_loop(envs, 200)},
    )


def time_mpc():
    """Each loop replays the same measurements, under which the input limits are active."""
    env = make_random_env(spectral_radius=0.95)
    model, y = env.unwrapped.system.steady_filter.model, lg.collect(env, 200, scale=3).y
    for delay in (0, 100):
        controller = lg.MPC(model.with_input_delays(delay), action_limit=0.05 / (1 + 100 * delay), output_limit=30)

        def run_controller(controller=controller):
            controller.reset()
            for row in y:
                controller.act(row)

        with mock.patch.object(Projection, "solve", autospec=True, side_effect=Projection.solve) as solve:
            run_controller()
        bounds = [(call.args[0], call.args[1].copy()) for call in solve.call_args_list]

        def run_solver(bounds=bounds):
            for projection, margins in bounds:
                projection.solve(margins)

        yield f"MPC.act x 200, delay {delay}", run_controller, {f"its {len(bounds)} quadratic programs": run_solver}


def time_designs():
    plants = {"n=4": make_random_env(), "n=50": make_random_env(50, 15, 15)} | {
        name: gym.make(f"latentgym/{name}-v0") for name in ("cdp", "iss", "cm5")
    }
    for name, env in plants.items():
        true = lg.Kalman(env.unwrapped.system)
        A, B, C = true.model_.A, true.model_.B, true.model_.C
        yield (
            f"LQG design, {name}",
            lambda true=true: lg.LQG(true),
            {"control.dlqr": lambda A=A, B=B, C=C: control.dlqr(A, B, C.T @ C, np.eye(B.shape[1]))},
        )
