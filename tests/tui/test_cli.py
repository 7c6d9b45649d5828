import os
import sys
from pathlib import Path

import pytest

from asyncrl_tui.cli import main
from tests.conftest import python
from tests.tui.logs import NASTY, end, evaluation, fault, progress, restart, start, write


def test_a_pipe_gets_the_report_of_the_newest_run_without_heavy_imports():
    os.utime(write(start(), run_dir="runs/z-older") / "events.jsonl", (1, 1))
    events = start(), progress(1), fault(2, message=NASTY), restart(2), evaluation(900, 42.0), progress(2)
    write(*events, end(), run_dir="runs/newer")
    result = python("-X", "importtime", "-m", "asyncrl_tui")
    assert result.returncode == 0
    assert result.stdout.startswith("runs/newer: finished, reached stop.env_steps")
    for expected in (
        "exception in step, env 2, 1 time, 1 restart",
        "[/tmp/x]",
        "return 42.0 +/- 4.5, complete",
    ):
        assert expected in result.stdout
    assert "\x1b" not in result.stdout and len(result.stdout) < 2000
    assert not {"torch", "gymnasium", "textual"} & set(result.stderr.split())


@pytest.mark.parametrize("words", [[], ["absent"], ["empty", "--once"], ["file"], ["--twice"]])
def test_a_bad_argument_is_one_line_and_status_2(words, monkeypatch, capsys):
    Path("empty").mkdir()
    Path("file").touch()
    monkeypatch.setattr(sys, "argv", ["asyncrl-monitor", *words])
    with pytest.raises(SystemExit, match="2"):
        main()
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("asyncrl-monitor: error:") and (words or ["runs"])[0] in line
