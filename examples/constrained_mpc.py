"""Model-predictive control on a learned model: reach a target without crossing a ceiling."""

import gymnasium as gym
import numpy as np
from scipy.optimize import Bounds

import latentgym as lg

TARGET, CEILING, MAX_INPUT = 1.0, 1.02, 0.3

spring = lg.LinearSystem(A=[[1, 0.2], [-0.04, 0.96]], B=[0, 0.2], C=[1, 0], W=1e-6, V=1e-5)
env = gym.make("latentgym/Linear-v0", system=spring, action_limit=MAX_INPUT)
estimator = lg.LearnedKalman().fit(lg.collect(env, steps=5000, seed=0))
controller = lg.MPC(
    estimator, 25, input_weight=0.01, setpoint=TARGET, action_limit=MAX_INPUT, output_limit=Bounds(-np.inf, CEILING)
)
y = lg.collect(env, 150, seed=1, excitation=None, policy=controller).y
print(f"Highest output {y.max():.3f} (ceiling {CEILING}); settled at {y[-50:].mean():.3f} (target {TARGET})")
