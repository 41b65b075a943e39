"""What a child inherits from this process, recorded so that a later child can inherit the same."""

import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field

from . import logs


def working_folder() -> str | None:
    try:
        return os.getcwd()
    except FileNotFoundError:  # it has been removed
        return None


@dataclass(frozen=True)
class Heritage:
    """`Heritage()` is this process as it is now."""

    env: Mapping[str, str] = field(default_factory=lambda: dict(os.environ))
    folder: str | None = field(default_factory=working_folder)
    import_path: list[str] = field(default_factory=lambda: list(map(os.path.abspath, sys.path)))
    log_levels: Mapping[str, int] = field(default_factory=logs.levels)
