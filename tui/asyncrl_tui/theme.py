"""The dark and the light theme, and the meaning of the words that style a picture."""

import os
from functools import cache

from rich.style import Style
from textual.color import Color
from textual.theme import Theme

# Each name's colour in the dark theme, and in the light one. The greys are nearly neutral, or a terminal
# with 256 colours would round them to blue.
_COLOURS = {
    "background": ("#16171c", "#fbfbfd"),
    "raised": ("#24262e", "#e9eaee"),
    "selected": ("#252f5e", "#d3e0fa"),
    "grid": ("#2a2c35", "#e0e1e6"),
    "faint": ("#454d6b", "#b6b9c4"),
    "muted": ("#8b94b5", "#5d6580"),
    "text": ("#d5dbf2", "#23252d"),
    "accent": ("#6cb2ff", "#0b5fd0"),
    "second": ("#c39bff", "#7b3fd1"),
    "third": ("#56d4d0", "#087a80"),
    "good": ("#7fd88f", "#187a36"),
    "warn": ("#f2c062", "#9a5b00"),
    "bad": ("#ff7a8a", "#c4203a"),
}
_PALENESS = 0.55


def _theme(name: str, dark: bool) -> Theme:
    colour = {role: pair[not dark] for role, pair in _COLOURS.items()}
    return Theme(
        name,
        primary=colour["accent"],
        secondary=colour["second"],
        accent=colour["accent"],
        success=colour["good"],
        warning=colour["warn"],
        error=colour["bad"],
        foreground=colour["text"],
        background=colour["background"],
        surface=colour["raised"],
        panel=colour["raised"],
        dark=dark,
        variables={
            "border-blurred": colour["faint"],
            "text-muted": colour["muted"],
            "footer-description-foreground": colour["muted"],
        },
    )


THEMES = _theme("dark", True), _theme("light", False)


def terminal_theme() -> str:
    """Some terminals give their background's colour number, of which 7 and 15 are white."""
    return "light" if os.environ.get("COLORFGBG", "").rpartition(";")[2] in ("7", "15") else "dark"


@cache
def resolve(style: str, dark: bool, background: str) -> Style:
    """`style` is a colour's name and any of bold, reverse and pale. on-NAME overrides `background`."""
    words = style.split()
    background = next((word.removeprefix("on-") for word in words if word.startswith("on-")), background)
    foreground = next((word for word in words if word in _COLOURS), "text")
    colour, fill = (Color.parse(_COLOURS[name][not dark]) for name in (foreground, background))
    if "pale" in words:
        colour = colour.blend(fill, _PALENESS)
    bold, reverse = "bold" in words, "reverse" in words
    return Style(color=colour.rich_color, bgcolor=fill.rich_color, bold=bold, reverse=reverse)
