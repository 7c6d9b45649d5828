"""Regenerates docs/images/monitor.png from a real run with faults. It needs the DejaVu fonts."""

import asyncio
import subprocess
import sys
import tempfile
import time
from functools import cache
from pathlib import Path

import gymnasium
from PIL import Image, ImageDraw, ImageFont
from rich.cells import cell_len

import asyncrl
from asyncrl_tui.app import Monitor

IMAGE = Path(__file__).parent.parent / "docs" / "images" / "monitor.png"
SIZE = 140, 40
CELL_WIDTH, CELL_HEIGHT, FONT_SIZE, MARGIN = 12, 24, 20, 16
BRAILLE_DOTS = (0, 0), (0, 1), (0, 2), (1, 0), (1, 1), (1, 2), (0, 3), (1, 3)

CONFIG = """
env = "simulator:CartPole"
run_dir = "runs/cartpole"
device = "cpu"
algorithm = { batch_steps = 1024 }
runners = { num_envs = 32, envs_per_host = 1 }
faults = { step_timeout_s = 10 }
evaluation = { interval_steps = 2000, duration = 4 }
stop = { env_steps = 60_000 }
"""
STEPS_SHOWN = 34_000


class Slow(gymnasium.Wrapper):
    def step(self, action):
        time.sleep(0.015)
        return self.env.step(action)


def simulator(context):
    """A slow CartPole that now and then raises, hangs or dies."""
    env = gymnasium.make("CartPole-v1")
    if context.in_evaluation:
        return env
    faults = (
        asyncrl.Fault("crash", probability=1.5e-4),
        asyncrl.Fault("segfault", at_call=700, slots=[21], lives=1),
        asyncrl.Fault("stall", at_call=200, slots=[5], lives=1),
        asyncrl.Fault("stall", at_call=950, slots=[11, 26, 30], lives=1),
    )
    return asyncrl.inject_faults(Slow(env), *faults, context=context)


@cache
def font(bold):
    return ImageFont.truetype(f"DejaVuSansMono{'-Bold' if bold else ''}.ttf", FONT_SIZE)


def render_screen(app):
    """Each character goes in its own cell, as in a terminal. An SVG would depend on its viewer's fonts."""
    width, height = app.size
    size = width * CELL_WIDTH + 2 * MARGIN, height * CELL_HEIGHT + 2 * MARGIN
    image = Image.new("RGB", size, app.current_theme.background)
    canvas = ImageDraw.Draw(image)
    with app._context():
        rows = app.screen._compositor.render_strips()
    for row, strip in enumerate(rows):
        x, y = MARGIN, MARGIN + row * CELL_HEIGHT
        for text, style, _ in strip:
            foreground, background = app.current_theme.foreground, app.current_theme.background
            if style and style.color:
                foreground = tuple(style.color.get_truecolor())
            if style and style.bgcolor:
                background = tuple(style.bgcolor.get_truecolor())
            if style and style.reverse:
                foreground, background = background, foreground
            if text:
                canvas.rectangle((x, y, x + cell_len(text) * CELL_WIDTH, y + CELL_HEIGHT), background)
            for character in text:
                draw_character(canvas, x, y, character, foreground, bool(style and style.bold))
                x += cell_len(character) * CELL_WIDTH
    return image


def draw_character(canvas, x, y, character, foreground, bold):
    if not "\u2800" <= character <= "\u28ff":
        canvas.text((x, y), character, foreground, font(bold))
        return
    for bit, (column, row) in enumerate(BRAILLE_DOTS):  # the font has no Braille
        if ord(character) >> bit & 1:
            canvas.circle(
                (x + (column + 0.5) * CELL_WIDTH / 2, y + (row + 0.5) * CELL_HEIGHT / 4), 2, foreground
            )


async def watch(run_dir, trainer):
    while not (run_dir / "events.jsonl").exists():
        assert trainer.poll() is None, "the run did not start"
        await asyncio.sleep(0.1)
    app = Monitor([run_dir], theme="dark")
    async with app.run_test(size=SIZE) as pilot:
        run = app.screen.run
        while (run.totals.env_steps or 0) < STEPS_SHOWN or not any(s.busy_s > 3 for s in run.slots):
            assert trainer.poll() is None, "the run ended before an env was stuck"
            await pilot.pause(0.2)
        await pilot.pause()
        render_screen(app).save(IMAGE, optimize=True)


def main():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "run.toml").write_text(CONFIG)
        (folder / "screenshot.py").write_text(Path(__file__).read_text())
        (folder / "simulator.py").write_text("from screenshot import simulator as CartPole\n")
        command = [sys.executable, "-m", "asyncrl", "train", "--config", "run.toml"]
        with subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL) as trainer:
            try:
                asyncio.run(watch(folder / "runs" / "cartpole", trainer))
            finally:
                trainer.terminate()
    print(f"Wrote {IMAGE}")


if __name__ == "__main__":
    main()
