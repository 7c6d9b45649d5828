"""Driving the app, and reading its screen."""

from contextlib import asynccontextmanager
from pathlib import Path

import anyio

from asyncrl_tui.app import Monitor


class Viewer:
    def __init__(self, pilot):
        self.pilot, self.app, self.press = pilot, pilot.app, pilot.press

    @property
    def rows(self):
        with self.app._context():
            return [strip.text for strip in self.app.screen._compositor.render_strips()]

    async def sees(self, *texts, without=()):
        """Wait for a screen with all of `texts`, where any run of spaces counts as one."""
        with anyio.move_on_after(60):
            while True:
                shown = "\n".join(" ".join(row.split()) for row in self.rows)
                if all(text in shown for text in texts) and not any(text in shown for text in without):
                    return shown
                await anyio.sleep(0.02)
        raise AssertionError(f"expected {texts}, and none of {without}, in:\n{shown}")


@asynccontextmanager
async def open_viewer(*paths, size=(80, 24), **options):
    app = Monitor([Path(path) for path in paths or ["run"]], **options)
    async with app.run_test(size=size, notifications=True) as pilot:
        yield Viewer(pilot)
