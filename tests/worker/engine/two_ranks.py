"""`python -m tests.worker.engine.two_ranks STORE DEVICE JOBS`: serve each job's model on two ranks.

Each rank prints a line of JSON for each job. One pair of processes does them all, and the second is
a fork, because importing torch takes longer than everything else.
"""

import json
import os
import sys

import torch
import torch.distributed as dist

from gpu_worker.engines._torch import TorchEngine

from ..scoring import load_model
from .driving import run_batch


def weight_bytes(model):
    """With all that a view keeps alive, but not the packed copy of a tied embedding."""
    embeddings = {m.weight.shape for m in model.modules() if isinstance(m, torch.nn.Embedding)}
    return sum(
        weight.nbytes if weight.is_mkldnn else weight.untyped_storage().nbytes()
        for weight in model.parameters()
        if not (weight.is_mkldnn and weight.shape in embeddings)
    )


def serve(rank, device, model, options, prompts, sampling, update=None):
    engine = TorchEngine(model, device=device, dtype="float32", **options)
    runner = engine._runner
    report = {
        "weight_bytes": weight_bytes(runner._model),
        "kv_heads": runner._memory.shape.heads,
    }
    if rank:
        engine.follow()
    else:
        if update is not None:
            engine.update_weights(engine.prepare_weights(load_model(update).state_dict()))
        report["tokens"] = run_batch(engine, prompts, **sampling)
        report["stats"] = engine.stats()
    engine.close()
    return report


def main():
    store, device, jobs = sys.argv[1:]
    follower = os.fork()
    rank = 0 if follower else 1
    backend = "gloo" if device == "cpu" else "cpu:gloo,cuda:nccl"
    dist.init_process_group(backend, f"file://{store}", rank=rank, world_size=2)
    torch.set_num_threads(1)
    for name, job in json.loads(jobs).items():
        try:
            report = serve(rank, device, **job)
        except ValueError as error:
            report = {"error": str(error)}
        os.write(sys.stdout.fileno(), f"{json.dumps([name, rank, report])}\n".encode())
    dist.destroy_process_group()
    if follower:
        sys.exit(os.waitstatus_to_exitcode(os.waitpid(follower, 0)[1]))


if __name__ == "__main__":
    main()
