"""What workers really send. The same values go through every subject."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from .client import small


@dataclass
class Record:
    id: int
    text: str
    score: float
    done: bool


def _tensor() -> Any:
    import torch  # only where it is needed: it is most of a process's start and memory

    return torch.linspace(0, 1, 384)


# The keys are those of `catalog.LOADS`.
MAKERS: dict[str, Callable[[], Any]] = {
    "small-dict": lambda: small(1),
    "ints": lambda: np.random.default_rng(0).integers(0, 128_000, 4096).tolist(),
    "dataclasses": lambda: [Record(n, f"text {n}", n / 7, n % 3 == 0) for n in range(64)],
    "tensor": _tensor,
    "image": lambda: np.linspace(0, 1, 3 * 224 * 224, dtype=np.float32).reshape(3, 224, 224),
    "many-arrays": lambda: {f"layer.{n}": np.full(4096, n, np.float32) for n in range(300)},
    "large-array": lambda: np.arange(4 << 20, dtype=np.float32),
}


def is_same(answer: Any, expected: Any) -> bool:
    if type(answer) is not type(expected):
        return False
    if type(expected) is dict:
        return answer.keys() == expected.keys() and all(
            is_same(answer[key], item) for key, item in expected.items()
        )
    if hasattr(expected, "shape"):
        return answer.dtype == expected.dtype and np.array_equal(answer, expected)
    return bool(answer == expected)


def many_dicts(count: int) -> list[dict[str, Any]]:
    return [{"id": n, "name": f"u{n}", "tags": ["a", "b"], "x": n / 2} for n in range(count)]
