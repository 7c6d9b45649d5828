"""The kinds of value that settings take."""

from collections.abc import Callable
from typing import Annotated, Any

from msgspec import Meta

Count = Annotated[int, Meta(ge=1)]
Natural = Annotated[int, Meta(ge=0)]
Fraction = Annotated[float, Meta(ge=0, le=1)]
Positive = Annotated[float, Meta(gt=0)]
Weight = Annotated[float, Meta(ge=0, le=1000)]
Reward = Annotated[float, Meta(ge=-1e30, le=1e30)]
Text = Annotated[str, Meta(min_length=1)]
Schedule = Fraction | Annotated[tuple[tuple[Natural, Fraction], ...], Meta(min_length=1)]
"""A constant, or `(env_steps, value)` points with straight lines between them."""

EnvName = str | Callable[..., Any]
Part = Annotated[Any, Meta(title="a name")]
"""The user's code: "module:name" or "file.py:name", a table of that `name` and arguments, or an object."""
Parts = Annotated[Any, Meta(title="a list of names")]
"""A tuple of parts. One part alone is taken for a list of one."""
