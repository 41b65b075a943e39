"""Engines for a host that seems to have four GPUs. Importing this module changes torch.

It is for the workers that tests start, whose ranks import it before they meet. gloo stands in for
NCCL, but for one difference: a collective that has lost a rank waits until it is aborted.
"""

import os
import threading

import torch
import torch.distributed as dist

from gpu_worker import Delta
from gpu_worker.engines._device import choose_device
from gpu_worker.engines._torch.communicator import Communicator

from .scripted_engine import RankedEngine

_current = threading.local()
_aborted = threading.Event()
_init_process_group = dist.init_process_group
_abort_process_group = dist.distributed_c10d._abort_process_group


def _visible():
    return os.environ.get("CUDA_VISIBLE_DEVICES", "0,1,2,3").split(",")


def _init_on_gloo(backend, **options):
    assert backend == "cpu:gloo,cuda:nccl"
    _init_process_group("gloo", **options)


def _abort():
    if "ABORT_HANGS" in os.environ:
        threading.Event().wait()
    _abort_process_group()
    _aborted.set()


torch.cuda.is_available = lambda: True
torch.cuda.device_count = lambda: len(_visible())
torch.cuda.set_device = lambda device: setattr(_current, "index", torch.device(device).index)
dist.init_process_group = _init_on_gloo
dist.distributed_c10d._abort_process_group = _abort


class PlacedEngine(RankedEngine):
    """Tells, for each rank, which GPU the worker gave it and which the torch engine would take."""

    def __init__(self, device=None):
        super().__init__()
        indices = _current.index, choose_device(device, Communicator().local_rank).index
        self._gpus = [None] * dist.get_world_size()
        dist.all_gather_object(self._gpus, [int(_visible()[index]) for index in indices])

    def info(self):
        return {"gpus": self._gpus}


class NcclEngine(RankedEngine):
    """As on a GPU, a step that has lost a rank raises nothing, and ends in garbage if aborted."""

    def __init__(self):
        super().__init__()
        self._communicator = Communicator()

    def step(self):
        try:
            return super().step()
        except RuntimeError:
            _aborted.wait()
            return {id: Delta("garbage", [0], "length") for id in self._requests}

    def close(self):
        self._communicator.close(tell_followers=True)
        print("closed", flush=True)
