"""What each member of one host finds in its environment: its GPUs, its cores and its rank."""

import os
import socket
import subprocess
from collections.abc import Mapping

# What torchrun sets for its own workers, besides the variables that `rank_variables` replaces.
_TORCHRUNS = {"GROUP_RANK", "GROUP_WORLD_SIZE", "ROLE_NAME", "ROLE_RANK", "ROLE_WORLD_SIZE"}


def is_torchruns(name: str) -> bool:
    """Whether a variable describes torchrun's job, which a group's ranks are no part of.

    With TORCHELASTIC_USE_AGENT_STORE, for one, they would wait for a store that nobody hosts.
    """
    return name.startswith("TORCHELASTIC_") or name in _TORCHRUNS


def visible_gpus(env: Mapping[str, str]) -> list[str]:
    """As CUDA_VISIBLE_DEVICES would name them. torch is not asked: the parent may not have it."""
    listed = {**os.environ, **env}.get("CUDA_VISIBLE_DEVICES")
    if listed is not None:
        names = [name.strip() for name in listed.split(",")]
        # CUDA stops at the first entry that is no device, which is how "-1" hides them all.
        invalid = (place for place, name in enumerate(names) if not name or name.startswith("-"))
        return names[: next(invalid, None)]
    try:
        listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True).stdout
    except FileNotFoundError:
        return []
    count = sum(line.startswith("GPU ") for line in listing.splitlines())
    return [str(number) for number in range(count)]


def count_cores() -> int:
    has_affinity = hasattr(os, "sched_getaffinity")
    return len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1


def share_of_cores(cores: int, size: int) -> dict[str, str]:
    """torch, MKL and OpenBLAS all go by this variable, and would each take every core."""
    return {"OMP_NUM_THREADS": str(max(cores // size, 1))}


def loopback_only() -> dict[str, str]:
    """Left alone, Gloo and NCCL listen on the interface that faces other hosts."""
    loopback = socket.if_indextoname(1)
    return {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}


def free_port(host: str) -> int:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with socket.socket(family) as probe:
        probe.bind((host, 0))
        port: int = probe.getsockname()[1]
    return port


def rank_variables(
    rank: int, hosts: list[str], master_port: int, init_method: str
) -> dict[str, str]:
    """What `torch.distributed` reads. `hosts` has each rank's address."""
    return {
        "RANK": str(rank),
        "WORLD_SIZE": str(len(hosts)),
        "LOCAL_RANK": str(hosts[:rank].count(hosts[rank])),
        "LOCAL_WORLD_SIZE": str(hosts.count(hosts[rank])),
        "MASTER_ADDR": hosts[0],
        "MASTER_PORT": str(master_port),
        "INIT_METHOD": init_method,
    }
