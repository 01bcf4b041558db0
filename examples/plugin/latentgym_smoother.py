"""A third-party estimator: exponential smoothing, with the weight that predicts best."""

import numpy as np

import latentgym as lg


class SmootherTracker(lg.Tracker):
    def __init__(self, weight, outputs):
        self.weight, self.outputs = weight, outputs
        self.reset()

    def reset(self):
        self.level, self.innovation = np.zeros((2, self.outputs))
        return self.level

    def observe(self, y):
        self.innovation = np.nan_to_num(y - self.level)
        return self.innovation

    def advance(self, u):
        self.level = self.level + self.weight * self.innovation
        return self.level


class Smoother(lg.Estimator):
    saved = ("weight_", "outputs_")

    def __init__(self, weights=(0.1, 0.5, 1.0)):
        self.weights = weights

    def fit(self, data):
        runs = data if isinstance(data, list) else [data]
        self.outputs_, errors = runs[0].y.shape[1], {}
        for weight in self.weights:
            self.weight_ = weight
            errors[weight] = sum(np.nansum((run.y - self.predict(run)) ** 2) for run in runs)
        self.weight_ = min(errors, key=errors.get)
        return self

    def online(self):
        return SmootherTracker(self.weight_, self.outputs_)
