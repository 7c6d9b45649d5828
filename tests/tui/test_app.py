import shutil
from pathlib import Path

import pytest
from rich.cells import cell_len

from asyncrl.live import CommandInbox
from tests.tui.logs import NASTY, end, evaluation, fault, progress, restart, start, write, write_status
from tests.tui.screen import open_viewer

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize(("size", "theme"), [((80, 24), "dark"), ((200, 50), "light")])
async def test_foreign_text_garbles_no_screen(size, theme):
    write(
        start(env=NASTY, format_version=2),
        *(progress(second, metrics={NASTY: 1.0, "loss": float("nan")}) for second in (1, 2)),
        evaluation(1000, None, status="failed", problem=NASTY),
        fault(0, message=NASTY, traceback=NASTY, output=NASTY, phase="[/]"),
        '{"type": "progress", "env_st',
    )
    write_status(env0={"last_error": NASTY})
    async with open_viewer(size=size, theme=theme) as viewer:
        await viewer.sees("format 2, which needs a newer asyncrl")
        for key, expected in [
            ("1", "Bottleneck"),
            ("2", "Health"),
            ("3", "by cause"),
            ("enter", "Exception in [/]"),
            ("escape", "Latest exception in [/]"),
            ("4", "failed"),
            ("5", "smoothing"),
        ]:
            await viewer.press(key)
            await viewer.sees(expected, "[/tmp/x]")
            assert all(row.isprintable() and cell_len(row) == size[0] for row in viewer.rows)


async def test_sub_envs_can_be_sorted_filtered_and_opened():
    write(start(), progress(1), fault(700, output="the last words"), restart(700, count=9))
    write_status(1024, env5={"state": "stuck", "phase": "step", "busy_s": 600, "deadline_s": 900})
    async with open_viewer() as viewer:
        await viewer.press("2")
        await viewer.sees("▌5 ▲ stuck 1", "its deadline is 15m 00s", "1 of 1,024")
        await viewer.press("s", "r")
        await viewer.sees("▌1023 ■ ok")
        await viewer.press("slash", *"gone", "enter")
        await viewer.sees("▌700", "1,023 filtered out")
        await viewer.press("enter")
        await viewer.sees('File "sim.py", line 7', "the last words")
        await viewer.press("escape", "escape")
        await viewer.sees("1 of 1,024")


async def test_evaluations_metrics_and_help():
    system = {"gpu_percent": 45, "gpu_memory_mb": 2000}
    write(start(), progress(1), progress(2, system=system), evaluation(1000, 30.0), evaluation(2000, 20.0))
    async with open_viewer() as viewer:
        await viewer.pilot.click("Tabs", offset=(42, 0))
        await viewer.sees("★ best 1,000 30.0 ± 4.5 ✓ complete 10 0 1")
        await viewer.press("tab")
        await viewer.sees("CPU 30% of 8 cores", "GPU 45%", "GPU memory 2.0 GB")
        await viewer.press("slash", *"opy", "enter", "plus", "a")
        await viewer.sees("─ entropy ─", "smoothing 0.6", "by time")
        await viewer.press("question_mark")
        await viewer.sees("pause or resume", "no longer in use")


async def test_stopping_needs_a_yes_and_a_run_that_is_over_takes_no_commands():
    inbox = CommandInbox(write(start(), progress(1)))
    inbox.open()
    async with open_viewer() as viewer:
        await viewer.press("x")
        await viewer.sees("Stop run?")
        await viewer.press("enter", "c", "x")
        await viewer.sees("Stop run?")
        assert inbox.take() == ["checkpoint"]
        await viewer.press("y")
        await viewer.sees("Stopping.")
        assert inbox.take() == ["stop"]
        write(end("stopped"))
        await viewer.sees("FINISHED stopped on request", without=["p pause"])
        await viewer.press("p", "c", "x")
        assert inbox.take() == []
        shutil.rmtree("run")
        await viewer.sees("MISSING", "1,000")


async def test_the_picker_opens_one_run_after_another():
    write(start(), progress(1), end(), run_dir="runs/[b]one")
    write(start(pid=2**30), progress(2), run_dir="runs/two")
    async with open_viewer(*sorted(Path("runs").iterdir())) as viewer:
        await viewer.sees("[b]one ✓ finished 1,000", "two ✗ killed 2,000")
        await viewer.press("down", "enter")
        await viewer.sees("KILLED")
        await viewer.press("o", "slash", *"one", "enter", "enter")
        await viewer.sees("FINISHED reached stop.env_steps [b]one")
