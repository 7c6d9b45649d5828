"""Rewrite the reference in docs/config.md from the config Structs."""

from pathlib import Path

from asyncrl.config.help import reference

PAGE = Path(__file__).parent.parent / "docs/config.md"
FIRST_HEADING = "### Top level"


def current_page():
    lines = [PAGE.read_text().partition(FIRST_HEADING)[0].rstrip()]
    for section, described in reference():
        lines += ["", f"### `[{section.path}]`", "", section.__doc__] if section.path else ["", FIRST_HEADING]
        lines += ["", "| setting | default | accepts | meaning |", "|---|---|---|---|"]
        lines += [f"| `{s.name}` | {s.default} | {s.accepts} | {s.meaning} |" for s in described]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(current_page())
