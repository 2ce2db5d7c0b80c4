"""Runs a build's learner, in the host's C, on a plant that is its factory network or a change of it.

Points run from 0 to 1 over each input's range. Noise and errors are fractions of each output's span.
"""

from itertools import pairwise

import numpy as np
from scipy.signal import lfilter

JITTER, LOUD, QUIET = 0.01, 0.02, 0.002
HARMS = ("held", "held, no noise", "set points", "wandering", "one input moves", "roaming", "correlated noise")
RELEARNINGS = ("gain", "gain when aged", "wave", "wave when aged", "offset at rest")
AGE, LONGEST, MENDED = 2000, 4000, 0.2  # a change counts as learned once this fraction of its error is left


def correlated(rng, shape, time_constant):
    pole = 1 - 1 / time_constant
    return lfilter([np.sqrt(1 - pole**2)], [1, -pole], rng.normal(size=shape), axis=0)


def points_for(kind, shape, rng):
    points, jitter = rng.uniform(0.1, 0.9, (3, shape[1])), rng.normal(0, JITTER, shape)
    match kind:
        case "roaming":
            return rng.random(shape)
        case "set points":
            return points[np.arange(shape[0]) // 150 % len(points)] + jitter
        case "wandering":
            return np.abs((1.5 + 0.3 * correlated(rng, shape, 300)) % 2 - 1)  # reflected at the ends
        case "one input moves":
            return np.column_stack([rng.random(shape[0]), (points[0] + jitter)[:, 1:]])
    return points[0] + jitter


class LearnerTest:
    def __init__(self, build):
        self.learner, self._factory, self._box = build.host(), build.host(), build.program.step.box
        self.inputs = len(self._box.low)
        points = np.random.default_rng(99).random((4000, self.inputs))
        outputs = self.unchanged(points)
        self.span = np.ptp(outputs, axis=0)
        self._mean = outputs.mean(axis=0)
        self._elsewhere = points[:300]

    def _physical(self, points):
        return self._box.low + np.clip(points, 0, 1) * (self._box.high - self._box.low)

    def unchanged(self, points):
        return self._factory.step(self._physical(points))

    def changed(self, kind, rng):
        if kind.startswith("gain"):
            return lambda points: self._mean + 0.75 * (self.unchanged(points) - self._mean) + 0.05 * self.span
        if kind.startswith("offset"):
            return lambda points: self.unchanged(points) + 0.1 * self.span
        frequencies, phases = rng.normal(0, 3 / self.inputs**0.5, (self.inputs, len(self.span))), rng.uniform(0, 6)
        return lambda points: self.unchanged(points) + 0.1 * self.span * np.sin((points - 0.5) @ frequencies + phases)

    def learn(self, points, targets, noise):
        return self.learner.learn(self._physical(points), targets + noise * self.span)

    def error(self, plant, points=None):
        points = self._elsewhere if points is None else points
        errors = self.learner.step(self._physical(points)) - plant(points)
        return float(np.max(np.sqrt(np.mean(errors**2, axis=0)) / np.where(self.span > 0, self.span, np.inf)))

    def _errors_along(self, points, targets, noise, plant, judged=None):
        """The samples taught so far and the error then, at counts that grow by a tenth."""
        counts = np.unique(np.geomspace(1, len(points), round(np.log(len(points)) / np.log(1.1))).round().astype(int))
        for start, end in pairwise([0, *counts]):
            self.learn(points[start:end], targets[start:end], noise[start:end])
            yield end, self.error(plant, judged)

    def peak_harm(self, kind, samples, seed):
        rng = np.random.default_rng(seed)
        shape = (samples, len(self.span))
        points = points_for(kind, (samples, self.inputs), rng)
        noise = rng.normal(0, 0 if kind == "held, no noise" else LOUD, shape)
        if kind == "correlated noise":
            noise = LOUD / 2 * correlated(rng, shape, 10)
        self.learner.reset()
        return max(error for _, error in self._errors_along(points, self.unchanged(points), noise, self.unchanged))

    def samples_to_relearn(self, kind, seed):
        """At rest it is judged where it rests. `LONGEST` stands for never."""
        rng = np.random.default_rng(seed)
        resting = kind.endswith("at rest")
        plant, age = self.changed(kind, rng), AGE if resting or kind.endswith("aged") else 0
        points = points_for("held" if resting else "roaming", (age + LONGEST, self.inputs), rng)
        noise, judged = rng.normal(0, QUIET, (len(points), len(self.span))), points[:20] if resting else None
        self.learner.reset()
        goal = MENDED * self.error(plant, judged)
        if age:
            self.learn(points[:age], self.unchanged(points[:age]), noise[:age])
        errors = self._errors_along(points[age:], plant(points[age:]), noise[age:], plant, judged)
        return next((samples for samples, error in errors if error <= goal), LONGEST)

    def lag_behind_ramp(self, seed, samples=10_000):
        """The error at the end of a ramp of the gain and the offset, under roaming inputs."""
        rng = np.random.default_rng(seed)
        plant, points = self.changed("gain", rng), rng.random((samples, self.inputs))
        before, after = self.unchanged(points), plant(points)
        self.learner.reset()
        self.learn(
            points, np.linspace(0, 1, samples)[:, None] * (after - before) + before, rng.normal(0, QUIET, after.shape)
        )
        return self.error(plant)
