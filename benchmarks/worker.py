"""What the worker costs and gains, each beside a peer in the same run.

python -m benchmarks.worker [--only vllm update release] [--engine torch|vllm] [--rounds N]

| part | ours | beside |
|---|---|---|
| vllm | 16 streams from vLLM behind `launch` | vLLM's own `LLM.generate`, in this process |
| update | `update_weights` of a whole `state_dict()` | saving it as safetensors, and loading it |
| release | requests that use no new option | the same, on the released worker |

The contenders take turns, and each ratio is the median of the rounds' own.
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import safetensors.torch
import transformers

import gpu_worker
from tests.release import ROOT, unpack_release
from tests.worker.tiny_models import build_model

from .engine.contenders import Vllm, launched_worker
from .engine.race import (
    MODEL,
    TABLE_HEAD,
    Contender,
    Job,
    Outputs,
    race,
    report,
    report_rates,
    uniform_jobs,
)

VLLM = {"dtype": "float32", "enforce_eager": True, "max_model_len": 512}


def report_vllm(model: str, rounds: int) -> None:
    # The worker starts first, or it would inherit what vLLM does to this process's environment.
    with launched_worker(model, engine="vllm", **VLLM) as worker:
        in_process = Vllm(model, VLLM).run
        jobs = uniform_jobs(random.Random(0), 16)
        rates = race({"behind launch": worker, "in-process": in_process}, jobs, rounds)
    report_rates("vLLM, 16 streams, 32 in and 32 out", rates, 0.97)


def seconds(function: Callable[[], object]) -> float:
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def report_update(model: str, engine: str, rounds: int) -> None:
    """The peer saves to the usual temporary folder, unsynced, and loads into a model at hand."""
    load = partial(transformers.AutoModelForCausalLM.from_pretrained, model, dtype="float32")
    trainer, receiver = load(), load()
    options = VLLM if engine == "vllm" else {"dtype": "float32", "kv_blocks": 64}
    with gpu_worker.launch(model, engine=engine, **options) as llm:

        def update() -> None:
            llm.update_weights(trainer.state_dict()).remote()

        def through_a_file() -> None:
            safetensors.torch.save_model(trainer, path)
            safetensors.torch.load_model(receiver, path)

        times = []
        for _ in range(1 + rounds):
            with tempfile.TemporaryDirectory() as folder:
                path = f"{folder}/model.safetensors"
                times.append((seconds(update), seconds(through_a_file)))
    for name, pairs, target in [("the first", times[:1], None), ("after the first", times[1:], 2)]:
        ours, theirs = (statistics.median(each) * 1000 for each in zip(*pairs, strict=True))
        ratios = [file / call for call, file in pairs]
        workload = f"update_weights on {engine}, {name}, ms"
        report(workload, f"{ours:.0f}", f"safetensors {theirs:.0f}", ratios, target)


# A caller with its worker, for either version of the project. Each line in is a list of jobs.
CALLER = """
import json, sys, anyio, gpu_worker

async def main():
    async def stream(index, prompt, max_tokens):
        options = {"temperature": 0, "ignore_eos": True, "cache_salt": str(turn)}
        async for delta in llm.generate(prompt, max_tokens=max_tokens, **options):
            outputs[index] += delta.token_ids

    async with gpu_worker.launch(sys.argv[1], dtype="float32", kv_blocks=2048) as llm:
        turn = 0
        while line := await anyio.to_thread.run_sync(sys.stdin.readline):
            jobs, turn = json.loads(line), turn + 1
            outputs = [[] for _ in jobs]
            async with anyio.create_task_group() as tasks:
                for index, job in enumerate(jobs):
                    tasks.start_soon(stream, index, *job)
            print(json.dumps(outputs), flush=True)

anyio.run(main)
"""


@contextmanager
def caller_from(root: Path | str, model: str) -> Iterator[Contender]:
    with subprocess.Popen(
        [sys.executable, "-c", CALLER, model],
        cwd=root,
        env=os.environ | {"PYTHONPATH": str(root)},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as process:

        def run(jobs: list[Job]) -> Outputs:
            print(json.dumps(jobs), file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        yield run


def report_release(model: str, rounds: int) -> None:
    """A tiny model leaves the worker's own work nowhere to hide."""
    with tempfile.TemporaryDirectory() as release, tempfile.TemporaryDirectory() as folder:
        unpack_release(release, "gpu_worker")
        tiny = build_model(folder, vocab_size=20_000)
        for name, path, times in [("the model", model, 1), ("a tiny model", tiny, 5)]:
            with caller_from(ROOT, path) as present, caller_from(release, path) as released:
                for count in (1, 16):
                    jobs = uniform_jobs(random.Random(0), count)
                    rates = race({"now": present, "released": released}, jobs, times * rounds)
                    report_rates(f"{name}, {count} at once, 32 in and 32 out", rates, 1)


def main() -> None:
    parts = ["vllm", "update", "release"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts[1:])
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--engine", choices=["torch", "vllm"], default="torch", help="for update")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    transformers.logging.disable_progress_bar()
    print(TABLE_HEAD)
    if "update" in args.only:
        report_update(args.model, args.engine, args.rounds)
    if "release" in args.only:
        report_release(args.model, args.rounds)
    if "vllm" in args.only:
        report_vllm(args.model, args.rounds)


if __name__ == "__main__":
    main()
