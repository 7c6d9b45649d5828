import copy
import json
import shutil

import pytest
from hypothesis import HealthCheck, given, settings, strategies as st
from rich.cells import cell_len

from asyncrl_tui.drawing.charts import evaluation_chart, machine, speed_chart, training_chart
from asyncrl_tui.drawing.header import header, key_stats
from asyncrl_tui.drawing.health import health_map
from asyncrl_tui.drawing.incidents import incident_details, latest_incidents
from asyncrl_tui.drawing.pipeline import pipeline
from asyncrl_tui.drawing.plot import Trace, plot, smoothed, value_scale
from asyncrl_tui.drawing.symbols import SLOT_SYMBOLS
from asyncrl_tui.drawing.text import fit
from asyncrl_tui.report import report
from asyncrl_tui.run.folder import Run
from asyncrl_tui.run.series import Point
from tests.tui.logs import NASTY, end, evaluation, fault, progress, restart, start, write, write_status

CHARTS = training_chart, evaluation_chart, speed_chart
DRAWINGS = *CHARTS, header, key_stats, pipeline, machine, latest_incidents, health_map
ODD_NUMBERS = -1, 0, 1e-320, 1e99, -1e308, 10**400, float("nan")
ODD_VALUES = *ODD_NUMBERS, None, True, "", NASTY[:60], [], [{}], {"": {}}


def text_of(lines):
    return ["".join(text for text, _ in line) for line in lines]


def points_of(values):
    return [Point(x, value, value, value) for x, value in enumerate(values)]


def test_a_chart_keeps_a_spike_and_marks_the_newest_point():
    values = [0] * 500
    values[250] = 100
    rows = text_of(plot([Trace(points_of(values), "accent")], 40, 8))
    assert [row[:3] for row in rows[:3]] == ["120", "   ", " 80"]
    assert [any("\u2800" < character <= "\u28ff" for character in row) for row in rows[:2]] == [False, True]
    assert rows[-2].endswith("●")


def test_smoothing_is_unbiased_at_the_start():
    assert [point.mean for point in smoothed(points_of([6, 0]), 0.5)] == [6, 2]


@given(st.floats(-1e100, 1e100), st.floats(-1e100, 1e100), st.integers(2, 60))
def test_a_scale_covers_its_values_with_distinct_labels(a, b, rows):
    scale = value_scale(min(a, b), max(a, b), rows)
    slack = (scale.high - scale.low) * 1e-6
    assert scale.low - slack <= min(a, b) <= max(a, b) <= scale.high + slack
    assert len(set(scale.ticks.values())) == len(scale.ticks) > 0


@pytest.mark.parametrize(("width", "height"), [(76, 6), (196, 12)])
def test_one_stuck_env_in_1024_shows_on_the_map(width, height):
    path = write(start(), progress(1))
    write_status(1024, env777={"state": "stuck"})
    legend, *rows = text_of(health_map(Run(path).load(), width, height).lines)
    assert "1,023 ok" in legend
    assert len(rows) < height and max(map(len, rows)) <= width
    assert "".join(rows).count("▲") == 1


def test_no_two_states_share_a_symbol():
    assert len({symbol for symbol, _ in SLOT_SYMBOLS.values()}) == len(SLOT_SYMBOLS)


def test_returns_are_shown_by_policy():
    metrics = {"return/hider": 3.0, "return/seeker": -3.0} | {f"p{i}/loss": 1.0 for i in range(300)}
    run = Run(write(*(progress(second, metrics=metrics) for second in (1, 2)))).load()
    assert text_of(training_chart(run, 36, 7).lines)[0] == "A hider 3  B seeker -3"


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.randoms(use_true_random=True))
def test_any_value_in_any_field_is_drawn_cleanly(rng):
    def corrupt(fields):
        for key, value in fields.items():
            if key != "type" and rng.random() < 0.15:
                fields[key] = copy.deepcopy(rng.choice(ODD_VALUES))
            elif isinstance(value, dict):
                corrupt(value)
        return fields

    events = [start(), progress(1), fault(), restart(), evaluation(1, 2.0), progress(2), evaluation(2, 3.0)]
    shutil.rmtree("run", ignore_errors=True)
    if rng.randrange(2):
        events.append(end(error="failed"))
    path = write(*map(corrupt, events))
    write_status(env1={"state": "stuck", "phase": "step", "busy_s": 2, "deadline_s": 9, "last_error": "x"})
    status = json.loads((path / "status.json").read_text())
    (path / "status.json").write_text(
        json.dumps(corrupt(status | {"slots": [*map(corrupt, status["slots"])]}))
    )
    run = Run(path).load()
    width, height = rng.randrange(1, 200), rng.randrange(1, 30)
    lines = [line for draw in DRAWINGS for line in draw(run, width, height).lines]
    lines += [line for incident in run.history.incidents.recent for line in incident_details(incident, width)]
    for row in text_of(fit(line, width) for line in lines):
        assert row.isprintable() and cell_len(row) == width
    assert report(run).replace("\n", "").isprintable()
