"""PPO on raw observations, on a stack of past ones, and on estimated states.

    python examples/stable_baselines.py [training steps] [seeds]

The plant is a lightly damped mass with a noisy position sensor, so one observation hides the velocity.
"""

import sys

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize

import latentgym as lg

STEPS = int(sys.argv[1]) if len(sys.argv) > 1 else 100_000
SEEDS = int(sys.argv[2]) if len(sys.argv) > 2 else 3
MASS = lg.LinearSystem(A=[[1, 0.2], [-0.1, 0.97]], B=[0, 0.2], C=[1, 0], W=[1e-4, 0.01], V=0.1)
torch.set_num_threads(1)


def plant():
    return gym.make("latentgym/Linear-v0", system=MASS, action_limit=1.0, max_episode_steps=200)


def vector(make):
    return DummyVecEnv([lambda: Monitor(make())] * 8)


train = lg.collect(plant(), steps=5000, seed=0)
estimator = lg.LearnedKalman().fit(train)
VIEWS = {
    "raw observation": lambda: vector(plant),
    "stack of 8 observations": lambda: VecFrameStack(vector(plant), 8),
    "estimated state": lambda: vector(lambda: lg.EstimatedState(plant(), estimator, normalise=train)),
}

for name, view in VIEWS.items():
    returns = []
    for seed in range(SEEDS):
        env = VecNormalize(view(), norm_obs=False, gamma=0.95)
        policy = PPO("MlpPolicy", env, n_steps=256, batch_size=256, gamma=0.95, seed=seed, device="cpu").learn(STEPS)
        test = view()
        test.seed(1000)
        returns.append(evaluate_policy(policy, test, n_eval_episodes=40)[0])
    print(f"{name}: mean return {np.mean(returns):.1f} (seeds: {', '.join(f'{each:.1f}' for each in returns)})")

# A trained policy, plus excitation, collects the data for the next fit.
wrapped = lg.EstimatedState(plant(), estimator, normalise=train)
again = lg.collect_episodes(wrapped, episodes=10, policy=policy, scale=0.5, record="measurement")
print("Refitted under the policy, with poles", lg.LearnedKalman().fit(again).model_.poles.round(3))

runs = lg.collect_episodes(plant(), episodes=40, policy=lg.LQG(estimator, action_limit=1.0), excitation=None)
costs = [np.sum(run.x[:, 0] ** 2) + np.sum(run.u**2) for run in runs]
print(f"LQG on the learned model: mean return {-np.mean(costs):.1f}")
