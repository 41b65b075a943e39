"""How rank 0 tells the other ranks what to compute, and gives them new weights."""

import logging
import os
from datetime import timedelta
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from .._local_rank import local_rank
from .batch import Chunk, flatten, unflatten

logger = logging.getLogger("gpu_worker")

# Followers wait for the next batch however long the server is idle. A dead peer still wakes them:
# its sockets close.
_IDLE_TIMEOUT = timedelta(days=3650)
# Within a step no rank is idle. NCCL may never notice a dead peer, but it does end a process whose
# collective has timed out.
_STEP_TIMEOUT = timedelta(minutes=5)
# Each order starts with a number: one of these, or else the length of a batch.
_STOP, _WEIGHT = 0, -1
# A weight travels as its bytes, since gloo does not know every dtype. This list names its dtype.
_DTYPES = sorted({kind for kind in vars(torch).values() if isinstance(kind, torch.dtype)}, key=str)


class Weight(NamedTuple):
    number: int  # Among the model's tensors.
    values: Tensor  # Flat.


class Communicator:
    """This process's place in torch.distributed's default group, or rank 0 of 1 without one."""

    def __init__(self) -> None:
        joined = dist.is_available() and dist.is_initialized()
        self.rank = dist.get_rank() if joined else 0
        self.size = dist.get_world_size() if joined else 1
        self.local_rank = int(os.environ.get("LOCAL_RANK", 0)) if joined else 0
        self._group = self.model_group = None
        if self.size > 1:
            # gloo sleeps while it waits, where NCCL would spin on the GPU.
            self._group = dist.new_group(backend="gloo", timeout=_IDLE_TIMEOUT)
            self.model_group = dist.new_group(timeout=_STEP_TIMEOUT)
            self.local_rank = local_rank(self._group)

    def wait_for_all(self) -> None:
        self.minimum(0)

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

    def send_weight(self, number: int, tensor: Tensor) -> None:
        if self._group is not None:
            self._broadcast([_WEIGHT])
            self._broadcast([number, _DTYPES.index(tensor.dtype), tensor.numel()])
            dist.broadcast(tensor.contiguous().view(-1).view(torch.uint8), 0, self._group)

    def receive(self) -> list[Chunk] | Weight | None:
        """The next batch or weight, or `None` when rank 0 has closed."""
        [order] = self._broadcast([0])
        if order == _WEIGHT:
            number, dtype, size = self._broadcast([0, 0, 0])
            values = torch.empty(size, dtype=_DTYPES[dtype])
            dist.broadcast(values.view(torch.uint8), 0, self._group)
            return Weight(number, values)
        return None if order == _STOP else unflatten(self._broadcast([0] * order))

    def close(self, *, tell_followers: bool) -> None:
        if self._group is None:
            return
        try:
            if tell_followers and dist.is_initialized():  # An abort leaves no group.
                self._broadcast([_STOP])
        except RuntimeError as error:
            # Closing the group wakes the rest, and the death is for whoever owns them to report.
            logger.info("a rank was gone before it could be told to stop: %s", error)
        finally:
            groups = self._group, self.model_group
            self._group = self.model_group = None
            if dist.is_initialized():
                for group in groups:
                    dist.destroy_process_group(group)

    def _broadcast(self, numbers: list[int]) -> list[int]:
        tensor = torch.tensor(numbers, dtype=torch.long)
        dist.broadcast(tensor, 0, self._group)
        return tensor.tolist()
