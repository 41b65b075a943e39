"""How rank 0 tells the other ranks what to compute."""

import logging
import os
from datetime import timedelta

import torch
import torch.distributed as dist

from .batch import Chunk, flatten, unflatten

logger = logging.getLogger("gpu_worker")

# Followers wait for the next batch however long the server is idle. A dead peer still wakes them:
# its sockets close.
_IDLE_TIMEOUT = timedelta(days=3650)
_STOP = 0


class Ranks:
    """This process's place in torch.distributed's default group, or rank 0 of 1 without one."""

    def __init__(self) -> None:
        joined = dist.is_available() and dist.is_initialized()
        self.rank = dist.get_rank() if joined else 0
        self.size = dist.get_world_size() if joined else 1
        self.local_rank = int(os.environ.get("LOCAL_RANK", self.rank)) if joined else 0
        # gloo sleeps while it waits, where NCCL would spin on the GPU.
        self._group = (
            dist.new_group(backend="gloo", timeout=_IDLE_TIMEOUT) if self.size > 1 else None
        )

    def minimum(self, value: int) -> int:
        if self._group is None:
            return value
        values = torch.tensor([value])
        dist.all_reduce(values, dist.ReduceOp.MIN, self._group)
        return int(values)

    def send(self, batch: list[Chunk]) -> None:
        if self._group is not None:
            numbers = flatten(batch)
            self._broadcast([len(numbers)])
            self._broadcast(numbers)

    def receive(self) -> list[Chunk] | None:
        """The next batch, or `None` when rank 0 has closed."""
        [length] = self._broadcast([0])
        return None if length == _STOP else unflatten(self._broadcast([0] * length))

    def close(self, *, tell_followers: bool) -> None:
        if self._group is None:
            return
        try:
            if tell_followers:
                self._broadcast([_STOP])
        except RuntimeError as error:
            # Closing the group wakes the rest, and the death is for whoever owns them to report.
            logger.info("a rank was gone before it could be told to stop: %s", error)
        finally:
            group, self._group = self._group, None
            if dist.is_initialized():
                dist.destroy_process_group(group)

    def _broadcast(self, numbers: list[int]) -> list[int]:
        tensor = torch.tensor(numbers, dtype=torch.long)
        dist.broadcast(tensor, 0, self._group)
        return tensor.tolist()
