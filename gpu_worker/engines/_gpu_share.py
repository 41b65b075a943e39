"""The share of its GPU that a worker was given. Ray counts fractions of a GPU, and enforces none.

The share is kept in the environment, which reaches whichever engine the worker builds.
"""

import os

_VARIABLE = "GPU_WORKER_GPU_SHARE"
# The rest of the memory covers CUDA's context, fragmentation and the libraries' workspaces.
USABLE = 0.9


def set_gpu_share(gpus: float | None) -> None:
    if gpus is not None and 0 < gpus < 1:
        os.environ[_VARIABLE] = str(gpus)


def gpu_share() -> float | None:
    """`None` for a worker that has whole GPUs."""
    return float(os.environ[_VARIABLE]) if _VARIABLE in os.environ else None
