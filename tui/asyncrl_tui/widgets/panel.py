"""The widget behind every picture."""

from collections.abc import Callable

from rich.segment import Segment
from textual.content import Content
from textual.geometry import Region, Size
from textual.strip import Strip
from textual.widget import Widget

from asyncrl_tui.drawing.ink import Line, Picture, fit
from asyncrl_tui.theme import resolve

Draw = Callable[[int, int], Picture]
"""Takes a width and a height."""


class Panel(Widget):
    """Repaints only the lines that have changed, which is what keeps a live view cheap."""

    ALLOW_SELECT = False

    def __init__(self, draw: Draw, *, id: str | None = None, classes: str = "", ground: str = "background"):
        super().__init__(id=id, classes=classes)
        self._draw, self._ground = draw, ground
        self.picture = Picture([])

    def redraw(self) -> None:
        width, height = self.size
        if width <= 0 or height <= 0:
            return
        old, new = self.picture, self._drawn(width, height)
        self.picture = new
        # As Content, or brackets in them would be read as markup.
        if new.title != old.title:
            self.border_title = Content(new.title)
        if new.caption != old.caption:
            self.border_subtitle = Content(new.caption)
        changed = [y for y in range(height) if old.lines[y : y + 1] != new.lines[y : y + 1]]
        if changed:
            self.refresh(*(Region(0, y, width, 1) for y in changed))

    def on_resize(self) -> None:
        self.redraw()

    def on_show(self) -> None:
        self.redraw()

    def render_line(self, y: int) -> Strip:
        lines = self.picture.lines
        return strip_of(lines[y] if y < len(lines) else [], self.size.width, self, self._ground)

    def _drawn(self, width: int, height: int) -> Picture:
        return self._draw(width, height)


class FittedPanel(Panel):
    """As tall as its picture, which may take up to a quarter of the screen."""

    DEFAULT_CSS = "FittedPanel { height: auto; }"

    def get_content_height(self, container: Size, viewport: Size, width: int) -> int:
        return max(1, len(self._draw(width, self._budget).lines))

    @property
    def _budget(self) -> int:
        return self.app.size.height // 4

    def _drawn(self, width: int, height: int) -> Picture:
        picture = self._draw(width, self._budget)
        if max(1, len(picture.lines)) != height:
            self.refresh(layout=True)
        return picture


def strip_of(line: Line, width: int, widget: Widget, ground: str = "background") -> Strip:
    dark = widget.app.current_theme.dark
    return Strip(
        [Segment(text, resolve(style, dark, ground)) for text, style in fit(line, width) if text], width
    )
