"""Balance MuJoCo's InvertedPendulum from positions alone, after random episodes in which it falls."""

import gymnasium as gym

import latentgym as lg

env = gym.make("InvertedPendulum-v5")
env = gym.wrappers.TransformObservation(env, lambda y: y[:2], gym.spaces.Box(-float("inf"), float("inf"), (2,)))
for scale in (1.0, 0.3):
    estimator = lg.LearnedKalman().fit(lg.collect_episodes(env, 300, scale=scale))
    controller = lg.LQG(estimator, action_limit=env.action_space, from_zero=True)
    runs = lg.collect_episodes(env, 5, seed=1, excitation=None, policy=controller)
    print(f"scale {scale}: balanced for {[len(run) for run in runs]} steps")
