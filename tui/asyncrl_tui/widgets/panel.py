"""The widget behind every picture."""

from collections.abc import Callable

from rich.segment import Segment
from textual.content import Content
from textual.geometry import Region, Size
from textual.strip import Strip
from textual.widget import Widget

from asyncrl_tui.drawing.text import Line, Picture, fit
from asyncrl_tui.theme import resolve

Draw = Callable[[int, int], Picture]
"""Takes a width and a height."""


class Panel(Widget):
    """Repaints only the lines that have changed, which is what keeps a live view cheap."""

    ALLOW_SELECT = False

    def __init__(
        self, draw: Draw, *, id: str | None = None, classes: str = "", background: str = "background"
    ):
        super().__init__(id=id, classes=classes)
        self._draw = draw
        self._background = background
        self.picture = Picture([])

    def redraw(self) -> None:
        width, height = self.size
        if width <= 0 or height <= 0:
            return
        old = self.picture
        new = self.picture = self._make_picture(width, height)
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
        return strip_of(lines[y] if y < len(lines) else [], self.size.width, self, self._background)

    def _make_picture(self, width: int, height: int) -> Picture:
        return self._draw(width, height)


class FittedPanel(Panel):
    """As tall as its picture, which may take up to a quarter of the screen."""

    DEFAULT_CSS = "FittedPanel { height: auto; }"

    def get_content_height(self, container: Size, viewport: Size, width: int) -> int:
        return max(1, len(self._draw(width, self._max_height).lines))

    @property
    def _max_height(self) -> int:
        return self.app.size.height // 4

    def _make_picture(self, width: int, height: int) -> Picture:
        picture = self._draw(width, self._max_height)
        if max(1, len(picture.lines)) != height:
            self.refresh(layout=True)
        return picture


def strip_of(line: Line, width: int, widget: Widget, background: str = "background") -> Strip:
    dark = widget.app.current_theme.dark
    spans = ((text, style) for text, style in fit(line, width) if text)
    return Strip([Segment(text, resolve(style, dark, background)) for text, style in spans], width)
