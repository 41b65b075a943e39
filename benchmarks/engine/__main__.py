"""The torch engine beside its peers, on the CPU: `python -m benchmarks.engine [--only PART ...]`.

| part | the engine is beside |
|---|---|
| vllm | vLLM, eager, in float32 and in bfloat16 |
| llama.cpp | its `llama-server`, in float32 |
| transformers | `generate`, and transformers' continuous batching |
| prefix | itself, on a miss in the prefix cache |
| trpc | itself, behind `launch` |
"""

import argparse
import itertools
import random
import shutil
import statistics
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from typing import Any

import torch
import transformers

from gpu_worker.engines import TorchEngine

from .contenders import (
    continuous_batching,
    launched_worker,
    run_engine,
    run_generate,
    salts,
    vllm_apart,
)
from .race import (
    MODEL,
    TABLE_HEAD,
    WORKLOADS,
    Job,
    mixed_jobs,
    race,
    random_tokens,
    report,
    report_rates,
    uniform_jobs,
)

OPTIONS = {"device": "cpu", "kv_blocks": 2048}


@contextmanager
def our_engine(model: str, dtype: str = "float32") -> Iterator[Any]:
    with closing(TorchEngine(model, dtype=dtype, **OPTIONS)) as engine:
        yield partial(run_engine, engine)


def their_model(model: str) -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(model, dtype="float32")


def beside_vllm(model: str, rounds: int) -> None:
    for dtype in ("float32", "bfloat16"):
        with our_engine(model, dtype) as ours, vllm_apart(model, dtype) as vllm:
            for workload, jobs in WORKLOADS.items():
                contenders = {"engine": ours, "vLLM": vllm}
                rates = race(contenders, jobs, rounds, same_tokens=dtype == "float32")
                report_rates(f"{workload}, {dtype}", rates, 1)


def beside_llama_cpp(model: str, rounds: int) -> None:
    from .llama_cpp import llama_server

    with our_engine(model) as ours, llama_server(their_model(model)) as theirs:
        # For many requests and for prompts, the targets are to keep a lead.
        for (workload, jobs), target in zip(
            WORKLOADS.items(), (0.7, 1.42, 4.89, 1.22), strict=True
        ):
            report_rates(
                workload, race({"engine": ours, "llama.cpp": theirs}, jobs, rounds), target
            )


def beside_transformers(model: str, rounds: int) -> None:
    generate = partial(run_generate, their_model(model))
    with our_engine(model) as ours:
        with continuous_batching(their_model(model)) as batching:
            contenders = {"engine": ours, "continuous batching": batching, "generate": generate}
            rates = race(contenders, mixed_jobs(random.Random(0), 64), 1)
        report_rates("64 requests that share a prefix", rates, 2)
        for workload, jobs in itertools.islice(WORKLOADS.items(), 2):
            report_rates(workload, race({"engine": ours, "generate": generate}, jobs, rounds), 1)


def on_a_prefix_hit(model: str, rounds: int) -> None:
    rng = random.Random(0)
    prefix = random_tokens(rng, 1024)
    miss: list[float] = []
    hit: list[float] = []
    with our_engine(model) as ours:
        for salt in itertools.islice(salts, rounds):
            for times in (miss, hit):
                job = Job(prefix + random_tokens(rng, 16), 1)
                start = time.perf_counter()
                ours([job], salt)
                times.append(time.perf_counter() - start)
    on_hit, on_miss = (f"{statistics.median(times) * 1000:.0f}" for times in (hit, miss))
    ratios = [slow / fast for slow, fast in zip(miss, hit, strict=True)]
    workload = "first token after a 1,024-token prefix, ms"
    report(workload, f"hit {on_hit}", f"miss {on_miss}", ratios, 5)


def through_trpc(model: str, rounds: int) -> None:
    with our_engine(model) as ours, launched_worker(model, dtype="float32", **OPTIONS) as worker:
        # A difference of 3% needs many rounds. Very short requests leave it nowhere to hide.
        for prompt, output, times in ((32, 32, 3), (4, 12, 5)):
            jobs = uniform_jobs(random.Random(0), 16, prompt, output)
            rates = race({"through trpc": worker, "in-process": ours}, jobs, times * rounds)
            report_rates(f"16 streams, {prompt} in and {output} out", rates, 0.97)


PARTS = {
    "vllm": beside_vllm,
    "llama.cpp": beside_llama_cpp,
    "transformers": beside_transformers,
    "prefix": on_a_prefix_hit,
    "trpc": through_trpc,
}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--rounds", type=int, default=3, help="for all but the longest run")
    args = parser.parse_args()
    if "llama.cpp" in args.only and shutil.which("llama-server") is None:
        parser.error("llama-server is not on PATH: install llama.cpp, or leave it out with --only")

    transformers.logging.disable_progress_bar()
    print(f"{args.model}, {torch.get_num_threads()} threads, ", end="")
    print(f"torch {torch.__version__}, transformers {transformers.__version__}\n\n{TABLE_HEAD}")
    for part in args.only:
        PARTS[part](args.model, args.rounds)


if __name__ == "__main__":
    main()
