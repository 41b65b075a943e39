"""The released version of the project, unpacked from git's history."""

import subprocess
from pathlib import Path

RELEASE = "dea2801"
ROOT = Path(__file__).parents[1]


class NoHistory(Exception):
    """This copy of the project cannot give the release."""


def unpack_release(folder, *more):
    """Put the release's trpc, and `more`, in `folder`. First on PYTHONPATH, they hide ours."""
    try:
        archive = subprocess.run(
            ["git", "archive", RELEASE, "trpc", *more], cwd=ROOT, capture_output=True, check=True
        )
    except (OSError, subprocess.CalledProcessError) as error:
        raise NoHistory(f"git's history does not reach commit {RELEASE} here: {error}") from None
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return folder
