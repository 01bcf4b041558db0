"""Recovers Pendulum's hidden velocity near the hanging position, from its angle alone."""

import gymnasium as gym
import numpy as np

import latentgym as lg


class HangingAngle(gym.Wrapper):
    """Starts near the bottom, and shows only the sine of the angle, with some sensor noise."""

    def __init__(self, env):
        super().__init__(env)
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (1,), np.float64)

    def reset(self, *, seed=None, options=None):
        self.env.reset(seed=seed)
        self.unwrapped.state = np.array([np.pi, 0.0]) + self.np_random.uniform(-0.2, 0.2, 2)
        return self._measure(), {}

    def step(self, action):
        _, *outcome = self.env.step(action)
        return self._measure(), *outcome

    def _measure(self):
        return np.sin(self.unwrapped.state[:1]) + 0.005 * self.np_random.standard_normal(1)


def features_and_velocity(env, seeds):
    rows, rng = [], np.random.default_rng(seeds[0])
    for seed in seeds:
        env.reset(seed=seed)
        steps = [(*env.step(0.5 * rng.standard_normal(1))[0], 1.0, env.unwrapped.state[1]) for _ in range(200)]
        rows += steps[30:]  # after the filter's start-up
    return np.array(rows)[:, :-1], np.array(rows)[:, -1]


plant = HangingAngle(gym.make("Pendulum-v1"))
runs = lg.collect_episodes(plant, episodes=20, seed=0, scale=0.5)
env = lg.EstimatedState(plant, lg.LearnedKalman().fit(runs), normalise=runs)

# The true velocity only serves to read it off the learned basis, and on other episodes to score that.
readout = np.linalg.lstsq(*features_and_velocity(env, range(100, 105)), rcond=None)[0]
features, velocity = features_and_velocity(env, range(200, 205))
r_squared = 1 - np.mean((features @ readout - velocity) ** 2) / velocity.var()
print(f"R² of the hidden velocity: {r_squared:.4f}")
