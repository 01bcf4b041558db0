"""Train Stable-Baselines3 on a native vector env, with every stream filtered in one call."""

import sys

import gymnasium as gym
import numpy as np
from stable_baselines3 import PPO
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecEnv, VecMonitor

import latentgym as lg


class StableBaselinesEnvs(VecEnv):
    """Stable-Baselines3 has a vector interface of its own, which resets in the same step."""

    def __init__(self, envs):
        self.envs = envs
        super().__init__(envs.num_envs, envs.single_observation_space, envs.single_action_space)

    def reset(self):
        return self.envs.reset(seed=self._seeds[0])[0]

    def step_async(self, actions):
        self.actions = actions

    def step_wait(self):
        observations, rewards, terminated, truncated, info = self.envs.step(self.actions)
        infos = [{} for _ in rewards]
        for index in np.flatnonzero(terminated | truncated):
            infos[index] = {"terminal_observation": info["final_obs"][index], "TimeLimit.truncated": truncated[index]}
        return observations, rewards, terminated | truncated, infos

    def get_attr(self, attr_name, indices=None):
        return [getattr(self.envs, attr_name)] * self.num_envs

    def set_attr(self, attr_name, value, indices=None):
        setattr(self.envs, attr_name, value)

    def env_method(self, method_name, *arguments, indices=None, **options):
        return [getattr(self.envs, method_name)(*arguments, **options)] * self.num_envs

    def env_is_wrapped(self, wrapper_class, indices=None):
        return [False] * self.num_envs

    def close(self):
        self.envs.close()


spring = lg.LinearSystem(A=[[1, 0.2], [-0.1, 0.97]], B=[0, 0.2], C=[1, 0], W=0.01, V=0.1)
settings = {"id": "latentgym/Linear-v0", "system": spring, "action_limit": 2.0, "max_episode_steps": 100}
train = lg.collect(gym.make(**settings), 5000)
envs = gym.make_vec(num_envs=256, autoreset_mode=gym.vector.AutoresetMode.SAME_STEP, **settings)
envs = VecMonitor(StableBaselinesEnvs(lg.VectorEstimatedState(envs, lg.LearnedKalman().fit(train), normalise=train)))
model = PPO("MlpPolicy", envs, n_steps=16, batch_size=512, n_epochs=4, learning_rate=1e-3, gamma=0.95, seed=0)
before = evaluate_policy(model, envs, 256)[0]
model.learn(int(sys.argv[1]) if len(sys.argv) > 1 else 100_000)
print(f"Mean return: {before:.1f} before training, {evaluate_policy(model, envs, 256)[0]:.1f} after")
