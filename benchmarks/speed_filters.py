"""Filters, in batches and step by step, and what follows from a model."""

from dataclasses import replace
from functools import partial

import control
import numpy as np
import torch
from filterpy.kalman import KalmanFilter
from statsmodels.tsa.statespace.kalman_smoother import KalmanSmoother
from timing import SEED, add_gaps, make_random_env

import latentgym as lg


def make_statsmodels_filter(system, data):
    n = len(system.A)
    peer = KalmanSmoother(k_endog=len(system.C), k_states=n)
    peer.bind(data.y.copy())
    peer["design"], peer["obs_cov"], peer["transition"] = system.C, system.V, system.A
    peer["selection"], peer["state_cov"], peer["state_intercept"] = np.eye(n), system.W, system.B @ data.u.T
    peer.initialize_known(np.zeros(n), system.steady_filter.error_cov)
    return peer


def make_filterpy_loop(system, data, use_state=lambda peer: None):
    peer = KalmanFilter(len(system.A), len(system.C), system.B.shape[1])
    peer.F, peer.B, peer.H, peer.K = system.A, system.B, system.C, system.steady_filter.correction_gain
    peer.x = np.zeros(len(system.A))

    def loop():
        for u, y in zip(data.u, data.y, strict=True):
            peer.update_steadystate(y)
            use_state(peer)
            peer.predict_steadystate(u)

    return loop


def make_tracking_loop(make_tracker, data):
    def loop():
        tracker = make_tracker()
        for u, y in zip(data.u, data.y, strict=True):
            tracker.step(u, y)

    return loop


def time_filters():
    for n, p, m, steps in ((4, 2, 3, 200), (4, 2, 3, 1_000_000), (50, 15, 15, 5000)):
        env = make_random_env(n, p, m)
        system, data = env.unwrapped.system, lg.collect(env, steps, SEED)
        for label, run in (("", data), (", 1% gaps", add_gaps(data))):
            peer = {"statsmodels": make_statsmodels_filter(system, run).filter}
            yield f"estimate, n={n}, T={steps:,}{label}", partial(lg.Kalman(system).estimate, run), peer
    env = make_random_env()
    system, data = env.unwrapped.system, lg.collect(env, 100_000, SEED)
    estimator, peer = lg.LearnedKalman().fit(data[:5000]), make_statsmodels_filter(system, data)
    yield (
        "TwoLayerAR.estimate, T=100,000",
        partial(lg.TwoLayerAR(10, 5, 4).fit(data).estimate, data),
        {"statsmodels": peer.filter},
    )
    yield (
        "detect_changes, T=100,000",
        partial(estimator.detect_changes, data),
        {"statsmodels' innovations": peer.filter},
    )
    for label, run in (("", data), (", 1% gaps", add_gaps(data))):
        peer = {"statsmodels": make_statsmodels_filter(system, run).smooth}
        yield f"smooth_states, T=100,000{label}", partial(lg.Kalman(system).smooth_states, run), peer
    runs, (F, from_u, K, _) = lg.collect_episodes(env, 4096, SEED, max_steps=200), estimator.model_.get_predictor()

    def filter_in_numpy():
        drive = np.stack([run.u for run in runs], 1) @ from_u.T + np.stack([run.y for run in runs], 1) @ K.T
        for t in range(1, len(drive)):
            drive[t] += drive[t - 1] @ F.T

    yield "estimate, 4,096 runs of 200", partial(estimator.estimate, runs), {"NumPy, steady gain": filter_in_numpy}
    module, u, y = (
        estimator.model_.to_torch(True),
        torch.randn(256, 1000, 2).double(),
        torch.randn(256, 1000, 3).double(),
    )

    def loop_in_torch():
        states = [torch.zeros(256, 4).double()]
        for u_t, y_t in zip(u.unbind(1), y.unbind(1), strict=True):
            x = states[-1]
            states.append(x @ module.A.T + u_t @ module.B.T + (y_t - x @ module.C.T) @ module.K.T)
        torch.stack(states).square().sum().backward()

    yield "to_torch, both passes", lambda: module(u, y).square().sum().backward(), {"a loop in torch": loop_in_torch}


def time_responses():
    env = make_random_env(spectral_radius=0.95)
    data, omega = lg.collect(env, 10_000, SEED), np.geomspace(0.01, 3, 200)
    estimator = lg.LearnedKalman().fit(data)
    plant, samples = estimator.model_.to_control(), [each.to_control() for each in estimator.sample_models(20)]
    yield (
        "simulate, T=10,000",
        partial(estimator.simulate, data.u),
        {"python-control": partial(control.forced_response, plant, U=data.u.T)},
    )
    future = replace(data, y=np.where(np.arange(len(data))[:, None] < 9900, data.y, np.nan))
    peer = {"statsmodels": make_statsmodels_filter(env.unwrapped.system, future).filter}
    yield "forecast with the model's error, T=10,000", partial(estimator.forecast, data[:9900], data.u[9900:]), peer
    peer = {"python-control, 20 samples": lambda: [control.step_response(each, T=np.arange(200)) for each in samples]}
    yield "step response with its band", estimator.compute_step_response, peer
    peer = {"python-control, 20 samples": lambda: [each.frequency_response(omega) for each in samples]}
    yield "frequency response with its band", partial(estimator.compute_frequency_response, omega), peer


def make_least_squares_loop(data, history=6):
    """The textbook recursion, with the history that suits the small random systems."""
    rows = np.lib.stride_tricks.sliding_window_view(np.hstack([data.u, data.y]), history, axis=0)

    def loop():
        covariance, weights = 100 * np.eye(rows[0].size), np.zeros((rows[0].size, data.y.shape[1]))
        for window, y in zip(rows, data.y[history:], strict=False):
            spread = covariance @ (regressor := window.ravel())
            gain = spread / (1 + regressor @ spread)
            weights += np.outer(gain, y - regressor @ weights)
            covariance -= np.outer(gain, spread)

    return loop


def time_trackers():
    for n, p, m in ((4, 2, 3), (50, 15, 15)):
        env = make_random_env(n, p, m)
        system, data = env.unwrapped.system, lg.collect(env, 2000, SEED)
        true, peer = lg.Kalman(system), {"filterpy": make_filterpy_loop(system, data)}
        yield f"2,000 tracker steps, n={n}", make_tracking_loop(true.online, data), peer
        yield f"2,000 monitor steps, n={n}", make_tracking_loop(true.monitor, data), peer
        controller, gain = lg.LQG(true), lg.LQG(true).gain
        peer = {"filterpy and a gain": make_filterpy_loop(system, data, lambda peer, gain=gain: -gain @ peer.x)}
        yield (
            f"2,000 LQG steps, n={n}",
            lambda controller=controller, y=data.y: [controller.act(row) for row in y],
            peer,
        )
    env = make_random_env()
    system, data = env.unwrapped.system, lg.collect(env, 20_000, SEED)
    peer = {"filterpy": make_filterpy_loop(system, data[:2000])}
    yield "2,000 TwoLayerAR steps", make_tracking_loop(lg.TwoLayerAR(10, 5, 4).fit(data).online, data[:2000]), peer
    late = lg.LearnedKalman().fit(data[:5000])
    late.model_ = late.model_.with_input_delays(100)
    whole = lg.LinearSystem(late.model_.A, late.model_.B, late.model_.C, 1.0, 1.0)
    peer = {"filterpy": make_filterpy_loop(whole, data[:2000])}
    yield "2,000 tracker steps, dead time 100", make_tracking_loop(late.online, data[:2000]), peer
    peer = {"recursive least squares in NumPy": make_least_squares_loop(data)}
    yield "20,000 AdaptiveKalman steps", make_tracking_loop(lg.AdaptiveKalman().fit(data[:500]).online, data), peer
