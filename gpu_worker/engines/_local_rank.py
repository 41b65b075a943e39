"""Which of the GPUs that a rank sees is its own."""

import hashlib
import os
import socket

import torch
import torch.distributed as dist


def local_rank(group: dist.ProcessGroup | None = None) -> int:
    """This rank's place among those that see the same GPUs. All of `group` must call this.

    LOCAL_RANK alone does not tell: a launcher sets it even if it shows each rank other GPUs.
    """
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    digest = hashlib.sha256(repr((socket.gethostname(), visible)).encode()).digest()
    own = torch.tensor(list(digest), device="cpu")
    views = [torch.empty_like(own) for _ in range(dist.get_world_size(group))]
    dist.all_gather(views, own, group)
    shares_gpus = [torch.equal(view, own) for view in views]
    if visible is not None and sum(shares_gpus) == 1:
        return 0
    return int(os.environ.get("LOCAL_RANK", sum(shares_gpus[: dist.get_rank(group)])))
