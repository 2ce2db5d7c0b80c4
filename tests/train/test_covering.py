import numpy as np
import pytest
from scipy.spatial.distance import cdist

from trimtab.codegen import InputError
from trimtab.train import cover_with_count, cover_with_epsilon, coverage, direct_training_set, grid

FINE = grid([0, 0], [1, 1], 201)


def true_epsilon(points):
    return cdist(FINE, points).min(axis=1).max()


def test_a_grid_leaves_half_a_cell_diagonal():
    nodes = grid([0, -10, 5], [1, 10, 6], [5, 3, 2])
    assert len(nodes) == 30
    assert coverage(nodes, [0, -10, 5], [1, 10, 6]).epsilon == pytest.approx(
        np.hypot(np.hypot(1 / 8, 1 / 4), 1 / 2), 0.01
    )


def test_the_hole_is_found_in_physical_units():
    kept = FINE[np.hypot(*(FINE - [0.7, 0.3]).T) > 0.2]
    epsilon, hole, _ = coverage(kept * [10, 100], [0, 0], [10, 100])
    assert (epsilon, *hole) == pytest.approx((0.2, 7, 30), rel=0.02)


@pytest.mark.parametrize(("count", "least"), [(1, 0.7071), (4, 0.3536), (9, 0.2306), (20, 0.1523)])
def test_least_epsilon_is_near_the_best_known_covering_of_a_square(count, least):
    points, epsilon = cover_with_count([0, 0], [1, 1], count)
    assert len(points) == count
    assert epsilon == pytest.approx(true_epsilon(points), rel=0.02)
    assert 0.99 * least < epsilon < 1.15 * least


def test_least_count_meets_epsilon():
    points, _ = cover_with_epsilon([0, 0], [1, 1], 0.15)
    assert true_epsilon(points) <= 0.1505
    assert len(points) <= 26  # 21 is the best known


def test_choosing_among_candidates_covers_them():
    points, epsilon = cover_with_epsilon([0, 0], [1, 1], 0.2, candidates=FINE)
    assert true_epsilon(points) == pytest.approx(epsilon) and epsilon <= 0.2
    assert cdist(points, FINE).min(axis=1).max() == 0
    assert cover_with_count([0, 0], [1, 1], 9, candidates=FINE).epsilon <= 2 * 0.2306 + 0.1


def test_direct_method_pairs_each_node_with_its_successor():
    table = direct_training_set(lambda node: 0.5 * node[0] + node[1], grid([0, 0], [2, 1], 2))
    assert table.tolist() == [[0, 0, 0], [0, 1, 1], [2, 0, 1], [2, 1, 2]]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: grid([0] * 6, [1] * 6, 25), "244,140,625 nodes"),
        (lambda: grid([1], [0], 3), "low below its high"),
        (lambda: cover_with_epsilon([0] * 5, [1] * 5, 0.01), "Raise it"),
        (lambda: cover_with_count([0], [1], 0), "out of reach"),
    ],
)
def test_impossible_requests_are_explained(make, message):
    with pytest.raises(InputError, match=message):
        make()
