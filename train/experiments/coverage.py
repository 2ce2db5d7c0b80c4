"""How well a set of examples covers a box of states and controls, and sets that cover it well.

A set is epsilon-informative when every point of the box lies within epsilon of an example. Distances are Euclidean,
with each axis scaled so that its range is 1.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.spatial import KDTree
from scipy.stats import qmc

from ...codegen import InputError
from ..identification.dataset import Array

_MAX_GRID_POINTS = 10_000_000
_MAX_COVER_POINTS = 5000
_PROBES = 4096
_PROBES_PER_POINT = 64


class Coverage(NamedTuple):
    epsilon: float  # the radius of the largest hole found
    hole: Array  # its centre, in physical units
    typical: float  # the median distance from a point of the box to its nearest example


class Cover(NamedTuple):
    points: Array
    epsilon: float


def coverage(examples: ArrayLike, low: ArrayLike, high: ArrayLike) -> Coverage:
    """Search the box for the point farthest from every example. A search can only underestimate epsilon."""
    low, span = _box(low, high)
    scaled = (np.asarray(examples, dtype=np.float64).reshape(-1, len(span)) - low) / span
    if not len(scaled) or not np.isfinite(scaled).all():
        raise InputError("Coverage needs at least one example, and no NaN or infinity. Drop the incomplete rows.")
    epsilon, hole, typical = _largest_hole(scaled)
    return Coverage(epsilon, low + span * hole, typical)


def grid(low: ArrayLike, high: ArrayLike, points: int | Sequence[int]) -> Array:
    """Every node of a regular grid with `points` per axis, ends included, the last axis varying fastest."""
    low, span = _box(low, high)
    counts = [points] * len(span) if isinstance(points, int) else list(points)
    if len(counts) != len(span) or min(counts) < 2:
        raise InputError(f"Got {counts} points for {len(span)} axes. Give each axis at least 2.")
    if math.prod(counts) > _MAX_GRID_POINTS:
        raise InputError(f"That grid has {math.prod(counts):,} nodes. Use fewer points per axis, or a cover instead.")
    axes = np.meshgrid(*(np.linspace(0, 1, count) for count in counts), indexing="ij")
    return low + span * np.stack(axes, axis=-1).reshape(-1, len(span))


def direct_training_set(step: Callable[[Array], ArrayLike], nodes: Array) -> Array:
    """The direct method: put the plant at each (state, control) node. Returns the node and then `step(node)`."""
    return np.hstack([nodes, np.array([np.ravel(step(node)) for node in nodes])])


def cover_with_count(
    low: ArrayLike, high: ArrayLike, count: int, *, candidates: ArrayLike | None = None, seed: int = 0
) -> Cover:
    """`count` points with a small epsilon.

    With `candidates`, such as the rows of a log, the points are chosen among them and cover them, and epsilon is
    within a factor of 2 of the least possible.
    """
    low, span = _box(low, high)
    if not 1 <= count <= _MAX_COVER_POINTS:
        raise InputError(f"A cover of {count} points is out of reach. Ask for 1 to {_MAX_COVER_POINTS}.")
    if candidates is not None:
        return _choose(np.asarray(candidates, dtype=np.float64), span, lambda size, _: size == count)
    points, epsilon = _spread(count, len(span), seed)
    return Cover(low + span * points, epsilon)


def cover_with_epsilon(
    low: ArrayLike, high: ArrayLike, epsilon: float, *, candidates: ArrayLike | None = None, seed: int = 0
) -> Cover:
    """Few points that leave no hole larger than `epsilon`, in the box or among `candidates`."""
    low, span = _box(low, high)
    if not epsilon > 0:
        raise InputError(f"Epsilon is {epsilon:g}. Give a fraction of the ranges above zero, such as 0.1.")
    if candidates is not None:
        return _choose(np.asarray(candidates, dtype=np.float64), span, lambda _, radius: radius <= epsilon)
    too_few, count = 0, 1
    best: tuple[Array, float] | None = None
    # Double the count until it is enough, then bisect to within 3%.
    while best is None or len(best[0]) - too_few > max(1, 0.03 * too_few):
        attempt = _spread(count, len(span), seed)
        if attempt[1] <= epsilon:
            best = attempt
        else:
            too_few = count
            if best is None and count * (attempt[1] / epsilon) ** len(span) > 2 * _MAX_COVER_POINTS:
                too_few = _MAX_COVER_POINTS
        if too_few >= _MAX_COVER_POINTS:
            raise InputError(f"An epsilon of {epsilon:g} needs over {_MAX_COVER_POINTS} points. Raise it.")
        count = min(2 * count, _MAX_COVER_POINTS) if best is None else (too_few + len(best[0])) // 2
    return Cover(low + span * best[0], best[1])


def _box(low: ArrayLike, high: ArrayLike) -> tuple[Array, Array]:
    low, high = np.ravel(low).astype(np.float64), np.ravel(high).astype(np.float64)
    if low.shape != high.shape or not len(low) or not (np.isfinite(high - low).all() and (low < high).all()):
        raise InputError(f"The box runs from {low.tolist()} to {high.tolist()}. Give each axis a low below its high.")
    return low, high - low


def _probes(count: int, axes: int, seed: int) -> Array:
    """Even points of the unit box, some pushed onto its faces and corners, where the holes tend to be."""
    points = qmc.Sobol(axes, seed=seed).random_base2(math.ceil(math.log2(count)))
    margin = 0.5 * len(points) ** (-1 / axes)
    return np.asarray(np.clip(points * (1 + 2 * margin) - margin, 0, 1))


def _largest_hole(points: Array, probes: int = _PROBES) -> tuple[float, Array, float]:
    tree = KDTree(points, balanced_tree=False)
    random = np.random.default_rng(0)
    trial = _probes(probes, points.shape[1], 0)
    distances = tree.query(trial)[0]
    typical = float(np.median(tree.query(random.random((512, points.shape[1])))[0]))
    farthest = np.argsort(distances)[-probes // 32 :]
    trial, distances = trial[farthest], distances[farthest]
    for stride in np.geomspace(0.3, 1e-3, 60) * distances.max():
        moved = np.clip(trial + stride * random.standard_normal(trial.shape), 0, 1)
        moved_distances = tree.query(moved)[0]
        better = moved_distances > distances
        trial[better], distances[better] = moved[better], moved_distances[better]
    return float(distances.max()), trial[distances.argmax()], typical


def _farthest_first(points: Array) -> Iterator[tuple[int, float]]:
    """Indices of `points`, each the farthest from those before, with the epsilon reached so far."""
    distances = np.full(len(points), np.inf)
    index = 0
    while distances[index] > 0:
        np.minimum(distances, np.linalg.norm(points - points[index], axis=1), out=distances)
        yield index, float(distances.max())
        index = int(distances.argmax())


def _choose(candidates: Array, span: Array, enough: Callable[[int, float], bool]) -> Cover:
    if candidates.shape[1:] == span.shape:
        candidates = candidates[np.isfinite(candidates).all(axis=1)]
    if candidates.shape[1:] != span.shape or not len(candidates):
        raise InputError(f"No candidate is a row of {len(span)} finite numbers. Give one column for each axis.")
    chosen = []
    for index, radius in _farthest_first(candidates / span):
        chosen.append(index)
        if enough(len(chosen), radius):
            break
    return Cover(candidates[sorted(chosen)], radius)


def _spread(count: int, axes: int, seed: int) -> tuple[Array, float]:
    """Start from even points, then move each towards the centre of the smallest ball around those nearest to it."""
    size = max(_PROBES, _PROBES_PER_POINT * count)
    probes = _probes(size, axes, seed)
    points = qmc.Halton(axes, seed=seed).random(count)
    for rate in np.geomspace(0.3, 0.01, 60):
        distances, owners = KDTree(points).query(probes)
        radii = np.zeros(count)
        np.maximum.at(radii, owners, distances)
        farthest = distances == radii[owners]
        points[owners[farthest]] += rate * (probes[farthest] - points[owners[farthest]])
    return points, _largest_hole(points, size)[0]
