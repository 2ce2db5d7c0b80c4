"""What the report says of a fit is checked against the plant that wrote the log."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from scipy.signal import freqz, lfilter
from typer.testing import CliRunner

from trimtab.cli import app
from trimtab.codegen import InputError
from trimtab.pipeline import simulate
from trimtab.runtime.logs.log import Log, write_log
from trimtab.train import fit, random_steps, validate
from trimtab.train.identification import figures, report
from trimtab.train.identification.responses import linearisations

STEP = 0.5
RESONANCE = [0, 0, 0, 0.3, 0.15], [1, -1.4, 0.65]
NOISE = 0.01


def logged(u, y, step=STEP):
    return Log.from_columns({"time [s]": step * np.arange(len(u)), "u [V]": u, "y [K]": y})


def linear_log(plant=RESONANCE, seed=0, amplitude=1.0, step=STEP):
    random = np.random.default_rng(seed)
    u = amplitude * random_steps(400, 1, (2, 12), seed=random)[:, 0]
    return logged(5 + u, random.normal(300 + lfilter(*plant, u), NOISE), step)


def linear_fit(log):
    return fit(log, ["u"], ["y"], model="linear", effort=0.01)


@cache
def resonance():
    return linear_fit(linear_log())


def test_validation_scores_another_log_in_physical_units():
    scores = validate(resonance(), linear_log(seed=1))
    assert scores.rmse == pytest.approx(NOISE, rel=0.2) and not scores.data.notes
    u, y = linear_log(seed=1).select(["u", "y"]).T
    assert validate(resonance(), logged(u, y + 2 * (np.arange(400) > 49))).rmse == pytest.approx(2, rel=0.02)


def test_validation_takes_a_faster_log_with_a_gap_and_one_at_rest():
    u, y = linear_log(seed=1).select(["u", "y"]).T
    u, y = np.repeat(u, 2), np.interp(np.arange(800) / 2, np.arange(400), y)
    u[400:420] = np.nan
    scores = validate(resonance(), logged(u, y, STEP / 2))
    assert len(scores.data.records) == 2 and 380 < len(scores.data) < 400 and scores.rmse < 0.05 * y.std()
    assert validate(resonance(), logged(np.full(200, 5.0), np.full(200, 300.0))).rmse < NOISE


@pytest.mark.parametrize(
    ("log", "note"),
    [(linear_log()[100:], "no independent test"), (linear_log(seed=1, amplitude=2), "outside the trained range")],
)
def test_validation_says_what_makes_its_score_doubtful(log, note):
    assert note in " ".join(validate(resonance(), log).data.notes)


@pytest.mark.parametrize(
    ("columns", "rows", "cause"),
    [(["u [V]", "y [degC]"], 400, "degC"), (["u [V]", "z [K]"], 400, "'y'"), (["u [V]", "y [K]"], 10, "longer log")],
)
def test_a_bad_validation_log_is_refused_before_any_training(columns, rows, cause, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("trimtab.train.fit", lambda *_, **__: pytest.fail("it trained"))
    values = linear_log().select(["u", "y"])
    write_log("first.csv", ["u [V]", "y [K]"], values)
    write_log("second.csv", columns, values[:rows])
    with pytest.raises(InputError, match=cause):
        command = "fit first.csv --inputs u --outputs y -o plant.onnx --validate second.csv"
        CliRunner().invoke(app, command, catch_exceptions=False)


@pytest.mark.slow
def test_the_command_prints_the_rule_and_the_score_that_onnxruntime_gives(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, seed in ("first.csv", 0), ("second.csv", 1):
        write_log(name, ["time [s]", "$u^$ [V]", "y [K]"], linear_log(seed=seed).values)
    command = "fit first.csv --inputs 2 --outputs y -o plant.onnx --model linear --effort 0.01 --validate second.csv"
    printed = CliRunner().invoke(app, command, catch_exceptions=False).stdout
    assert "Why this model: It is the smallest linear model" in printed
    (row,) = (line for line in printed.splitlines() if line.startswith("y [K]"))
    assert float(row.split()[2]) == pytest.approx(simulate("plant.onnx", "second.csv").rmse[0], rel=0.01)
    assert (tmp_path / "plant.fit.html").read_text().count("<figure>") == 5


@pytest.mark.slow
@pytest.mark.parametrize("later", [0, 120])
def test_the_plotted_step_response_bode_plot_and_poles_are_the_plants(later):
    model, plant = resonance().model, ([0] * later + RESONANCE[0], RESONANCE[1])
    model = replace(model, members=tuple(replace(m, taps=m.taps + np.array([later, 0])) for m in model.members))
    (point,) = linearisations(model)
    axes = figures.response_figure(model.data, [point], [(0, 0)], 160).axes
    (times, step), (hertz, gain), (_, phase) = (axis.lines[0].get_data() for axis in axes)
    np.testing.assert_allclose(times, STEP * np.arange(161))
    np.testing.assert_allclose(step, lfilter(*plant, np.ones(161)), atol=0.02)
    response = freqz(*RESONANCE, hertz, fs=1 / STEP)[1]
    radians = np.unwrap(np.angle(response)) - 2 * np.pi * hertz * STEP * later
    shown = hertz < 0.25 / STEP
    np.testing.assert_allclose(gain[shown], 20 * np.log10(np.abs(response))[shown], atol=0.5)
    np.testing.assert_allclose(phase[shown], np.degrees(radians)[shown], atol=3)

    rate = np.log(np.roots(RESONANCE[1])[0]) / STEP
    drawn = figures.pole_figure(model.data, [point]).axes[1].lines[-1].get_xydata()[0]
    np.testing.assert_allclose(drawn, [abs(rate) / (2 * np.pi), -rate.real / abs(rate)], rtol=0.02)


@pytest.mark.slow
def test_the_band_and_the_poles_are_those_of_a_committees_members():
    fits = [linear_fit(linear_log(([0, 1 - pole], [1, -pole]))).model for pole in (0.7, 0.9)]
    committee = replace(fits[0], members=tuple(model.members[0] for model in fits))
    points = linearisations(committee)
    assert all(np.abs(points[0].poles - pole).min() < 0.01 for pole in (0.7, 0.9))
    band = figures.response_figure(committee.data, points[:1], [(0, 0)], 60).axes[0].collections[0]
    times, heights = band.get_paths()[0].vertices.T
    # Members share the first fit's scale, in which each has the gain that its own log's deviations give.
    ratios = [fits[0].data.outputs.deviation[0] / model.data.outputs.deviation[0] for model in fits]
    settled = heights[times == times.max()]
    assert [settled.min(), settled.max()] == pytest.approx([min(ratios), max(ratios)], rel=0.02)


@pytest.mark.slow
@pytest.mark.parametrize(("pole", "verdict"), [(1.0, "integrating"), (1.05, "unstable; a deviation doubles in 7.")])
def test_a_plant_that_does_not_settle_is_called_so_and_judged_over_a_few_steps(pole, verdict):
    def under_feedback(seed):
        random = np.random.default_rng(seed)
        dither, noise = random_steps(800, 1, (2, 12), seed=random)[:, 0], random.normal(0, 0.002, 800)
        y = lfilter([0, 0.1], [1, 0.2 - pole], dither - 2 * noise) + noise
        return logged(dither - 2 * y, y)

    result = linear_fit(under_feedback(0))
    scores = validate(result, under_feedback(1))
    assert scores.rmse < 0.02
    assert report.error_table(result, scores)[0][0] == f"RMSE over {scores.horizon} steps"
    assert report.stability(linearisations(result.model)[0], result.model.data).startswith(verdict)
