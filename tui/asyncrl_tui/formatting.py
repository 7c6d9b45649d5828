"""Numbers, times and foreign text, as the screen and the report write them."""

import re
import time
from collections.abc import Iterable

MISSING = "-"

_ESCAPES = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|\x1b\][^\x07\x1b\n]*(?:\x07|\x1b\\)")
# Control codes, the marks that break or reverse a line, and the lone surrogates that cannot be encoded.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_MODULE_OF_AN_ERROR = re.compile(r"^(?:[a-z_]\w*\.)+(?=[A-Z]\w*:)")
_YEAR_3000 = 32_503_680_000
_DAY_S = 86_400


def printable(text: str) -> str:
    """Text without the codes that would let it move the cursor or restyle the terminal."""
    return _UNPRINTABLE.sub("", _ESCAPES.sub("", text)).expandtabs(4)


def one_line(text: str, limit: int = 300) -> str:
    line = " ".join(printable(text[: 4 * limit]).split())
    return line if len(line) <= limit else line[: limit - 1] + "…"


def headline(message: str) -> str:
    """An error in one line. Its module is left out, or a narrow column would show nothing else."""
    return _MODULE_OF_AN_ERROR.sub("", one_line(message))


def abridged(text: str, limit: int) -> str:
    """Both ends are kept, since a traceback says the most in its last lines."""
    if len(text) <= limit:
        return text
    return f"{text[: limit // 2]}\n… {len(text) - limit:,} characters left out …\n{text[-limit // 2 :]}"


def whole(value: float | None) -> str:
    return MISSING if value is None else f"{value:,.0f}"


def number(value: float | None) -> str:
    if value is None:
        return MISSING
    return f"{value:,.1f}" if 10 <= abs(value) < 1e5 else compact(value)


def compact(value: float, digits: int = 3) -> str:
    """Such as 0.25, 950, 12.5k or 3M."""
    rounded = float(f"{value:.{digits}g}")
    for unit, size in (("", 1e15), ("T", 1e12), ("B", 1e9), ("M", 1e6), ("k", 1e3)):
        if abs(rounded) >= size:
            return f"{rounded / size if unit else rounded:.{digits}g}{unit}"
    return f"{rounded:.{digits}g}"


def percent(share: float | None) -> str:
    return MISSING if share is None else f"{share:.0%}"


def megabytes(size_mb: float) -> str:
    return f"{size_mb:.0f} MB" if size_mb < 1000 else f"{size_mb / 1000:,.1f} GB"


def duration(seconds: float | None) -> str:
    """In its two largest units."""
    if seconds is None:
        return MISSING
    minutes, rest = divmod(round(min(max(0, seconds), 9999 * _DAY_S)), 60)
    hours, minutes = divmod(minutes, 60)
    if hours >= 48:
        return f"{hours // 24}d {hours % 24}h"
    return f"{hours}h {minutes:02}m" if hours else f"{minutes}m {rest:02}s" if minutes else f"{rest}s"


def latency(seconds: float | None) -> str:
    if seconds is None:
        return MISSING
    unit, scale = ("s", 1) if seconds >= 1 else ("ms", 1e3) if seconds >= 1e-3 else ("µs", 1e6)
    return f"{seconds * scale:.{int(seconds * scale < 100)}f} {unit}"


def clock(moment: float) -> str:
    """The time of day, or the date once that would be ambiguous."""
    if not 0 < moment < _YEAR_3000:
        return MISSING
    return time.strftime("%H:%M:%S" if time.time() - moment < _DAY_S else "%b %d", time.localtime(moment))


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def joined(parts: Iterable[str | None], separator: str = " · ") -> str:
    return separator.join(filter(None, parts))
