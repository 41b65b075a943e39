"""The released version of the project, unpacked from git's history."""

import subprocess
from pathlib import Path

RELEASE = "dea2801"
ROOT = Path(__file__).parents[1]


class NoHistory(Exception):
    """This copy of the project cannot give the release."""


def unpack_release(folder):
    """Put the release's package in `folder`. First on PYTHONPATH, it hides the present one."""
    try:
        archive = subprocess.run(
            ["git", "archive", RELEASE, "trpc"], cwd=ROOT, capture_output=True, check=True
        )
    except (OSError, subprocess.CalledProcessError) as error:
        raise NoHistory(f"git's history does not reach commit {RELEASE} here: {error}") from None
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return folder
