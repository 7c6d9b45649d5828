"""Starting a module of ours in another Python."""

import sys
from pathlib import Path


def main_arguments(module: str, *arguments: object, folder: Path = Path()) -> list[str]:
    """For `sys.executable`: call the module's `main` with these as text, on this process's import path.

    Relative paths start from `folder`. Unlike with multiprocessing, the user's script is never run again, so
    it needs no main guard.
    """
    end = 1 + len(arguments)
    code = f"import sys; sys.path[:] = sys.argv[{end}:]; from {module} import main; main(*sys.argv[1:{end}])"
    return ["-c", code, *map(str, arguments), *(str((folder / entry).absolute()) for entry in sys.path)]
