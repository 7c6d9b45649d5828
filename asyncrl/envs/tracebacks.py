"""An env's exception as text, which can be sent whether or not the exception could be pickled."""

from pathlib import Path
from traceback import TracebackException, format_exception_only

_LONGEST_MESSAGE = 2_000
_LONGEST_TRACEBACK = 12_000
_CACHED_TRACEBACKS = 64
_OWN_FOLDERS = Path(__file__).parent, Path(__file__).parent.with_name("config")

# Formatting takes longer than rebuilding a cheap env does, and a flaky env fails the same way each time.
_tracebacks: dict[tuple[object, ...], str] = {}


def describe_error(error: BaseException) -> tuple[str, str]:
    """A message, and a traceback that begins at the env's own code."""
    message = "".join(format_exception_only(error)).strip()
    if error.__cause__ or error.__context__ or isinstance(error, BaseExceptionGroup):
        return sendable(message), _format(error)
    key: tuple[object, ...] = (message,)
    entry = error.__traceback__
    while entry is not None:
        key, entry = (*key, entry.tb_frame.f_code, entry.tb_lasti), entry.tb_next
    if key not in _tracebacks:
        if len(_tracebacks) >= _CACHED_TRACEBACKS:
            _tracebacks.clear()
        _tracebacks[key] = _format(error)
    return sendable(message), _tracebacks[key]


def sendable(text: str, limit: int = _LONGEST_MESSAGE) -> str:
    """`text`, cut short in the middle if need be, and free of lone surrogates, which msgspec refuses."""
    if len(text) > limit:
        text = f"{text[: limit // 2]} [...] {text[-limit // 2 :]}"
    return text.encode(errors="backslashreplace").decode()


def _format(error: BaseException) -> str:
    details = TracebackException.from_exception(error)
    while len(details.stack) > 1 and _is_internal(details.stack[0].filename):
        del details.stack[0]
    return sendable("".join(details.format()), _LONGEST_TRACEBACK)


def _is_internal(filename: str) -> bool:
    return any(map(Path(filename).is_relative_to, _OWN_FOLDERS)) or "importlib" in filename
