import numpy as np
import pytest

from trimtab.codegen import InputError
from trimtab.train.experiments.excitation import doublets, multisine, peak_factor, random_steps


def test_multisines_are_orthogonal_flat_and_start_at_zero():
    signal = multisine(1000, 0.02, (0.1, 2.0), rms=[1.5, 3.0], channels=2)
    np.testing.assert_allclose(signal.T @ signal / 1000, np.diag([1.5**2, 3.0**2]), atol=1e-9)
    np.testing.assert_allclose(signal[0], 0, atol=1e-8)
    spectrum = np.abs(np.fft.rfft(signal[:, 0]))
    assert np.flatnonzero(spectrum > 1e-6).tolist() == list(range(2, 41, 2))
    np.testing.assert_allclose(spectrum[2:41:2], spectrum[2])


@pytest.mark.parametrize("seed", range(3))
def test_peak_factor_beats_schroeder_phases(seed):
    index = np.arange(39)
    angle = 2 * np.pi * np.outer(np.arange(1000) / 1000, index + 2)
    schroeder = np.cos(angle - np.pi * index * (index + 1) / 39).sum(axis=1)
    assert peak_factor(multisine(1000, 0.02, (0.1, 2.0), seed=seed))[0] < 0.95 * peak_factor(schroeder)


def test_doublets_take_turns():
    signal = doublets(8, 0.5, 0.5, amplitude=[1, 2], channels=2)
    assert signal.T.tolist() == [[0, 1, -1, 0, 0, 0, 0, 0], [0, 0, 0, 0, 0, 2, -2, 0]]


def test_random_steps_keep_their_bounds():
    signal = random_steps(5000, 0.1, (0.5, 1.0), amplitude=2.0)[:, 0]
    assert set(np.diff(np.flatnonzero(np.diff(signal)))) == set(range(5, 11))
    assert 1.9 < np.abs(signal).max() <= 2


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: multisine(100, 0.1, (1, 9)), "half the sample rate"),
        (lambda: multisine(100, 0.1, (1, 1.1), channels=3), "Lengthen the record"),
        (lambda: doublets(10, 0.1, 1.0), "Lengthen the record"),
        (lambda: random_steps(10, 0.1, 0.01), "at least one sample"),
        (lambda: random_steps(10, 0.0, 1.0), "above zero"),
    ],
)
def test_impossible_requests_are_explained(make, message):
    with pytest.raises(InputError, match=message):
        make()
