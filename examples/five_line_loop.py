"""From an unknown plant to a working controller."""

import gymnasium as gym
import numpy as np

import latentgym as lg

env = gym.make("latentgym/RandomLDS-v0")
train = lg.collect(env, steps=10_000, seed=0)
estimator = lg.LearnedKalman().fit(train)
controller = lg.LQG(estimator, output_weight=1.0, input_weight=1.0)
run = lg.collect(env, steps=1000, seed=1, policy=controller, excitation=None)

free = lg.collect(env, steps=1000, seed=1, excitation=None)
print(
    f"Mean y'y: {np.mean(np.sum(free.y**2, axis=1)):.2f} left alone, {np.mean(np.sum(run.y**2, axis=1)):.2f} controlled"
)
