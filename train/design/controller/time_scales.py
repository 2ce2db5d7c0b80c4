"""How fast a plant is, from steps on the whole model: at rest, friction can make it look far slower."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from .region import Region

MAX_SAMPLES = 2000
STEP = 0.4  # of a scaled command, each way


class TimeScales(NamedTuple):
    """In samples: until a step of the commands shows in the outputs, and until it has moved them all."""

    dead: float
    move: float


def time_scales(region: Region) -> TimeScales:
    dynamics, goals = region.dynamics, region.dynamics.goals
    n, m = dynamics.states, dynamics.commands
    points = np.tile(region.points[0], (2 * m, 1))
    points[:, n : n + m] += STEP * np.vstack([np.eye(m), -np.eye(m)])
    responses = np.zeros((MAX_SAMPLES, m, len(goals.tracked)))
    for response in responses:
        points[:, :n], outputs = np.hsplit(dynamics.advance(points), [n])
        up, down = np.split(np.clip(np.nan_to_num(outputs[:, goals.tracked]), -1e6, 1e6), 2)
        response[:] = (up - down) / (2 * STEP)
    sizes = np.linalg.svd(responses, compute_uv=False)
    enough = min(0.5, 0.63 * sizes[MAX_SAMPLES // 2 :, -1].max())
    dead, move = 1 + goals.delay + np.argmax(sizes[:, [0, -1]] >= [0.05 * enough, enough], axis=0)
    return TimeScales(float(dead), float(max(move, 2)))
