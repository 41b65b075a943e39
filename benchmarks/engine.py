"""The torch engine beside transformers, and through trpc: `python -m benchmarks.engine`.

Everyone gets the same prompts, decodes greedily in float32, and has to produce the same tokens.
A rate counts the output tokens that were asked for, over the whole time, prefill included. Each
run starts with nothing of its prompts in any cache. Where there are several rounds the contenders
take turns, and each figure is a median. A ratio is taken within each round, where the machine's
speed had least time to drift, and its range is shown. A short run that other processes disturbed
is taken again.
"""

import argparse
import itertools
import random
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import anyio
import anyio.from_thread
import psutil
import torch
import transformers

import gpu_worker
from gpu_worker import GenerationRequest, SamplingParams
from gpu_worker.engines import TorchEngine

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Job(NamedTuple):
    prompt: list[int]
    max_tokens: int


Outputs = list[list[int]]
Contender = Callable[[list[Job]], Outputs]
Rates = dict[str, list[float]]

_salts = map(str, itertools.count())


def random_tokens(rng: random.Random, count: int) -> list[int]:
    return [rng.randrange(100, 20_000) for _ in range(count)]


def mixed_jobs(rng: random.Random) -> list[Job]:
    system = random_tokens(rng, 256)
    return [
        Job(system + random_tokens(rng, rng.randint(8, 40)), rng.randint(8, 48)) for _ in range(64)
    ]


def uniform_jobs(rng: random.Random, count: int) -> list[Job]:
    return [Job(random_tokens(rng, 32), 32) for _ in range(count)]


def run_engine(engine: TorchEngine, jobs: list[Job], salt: str | None = None) -> Outputs:
    salt = salt or next(_salts)
    for id, job in enumerate(jobs):
        params = SamplingParams(max_tokens=job.max_tokens, temperature=0, ignore_eos=True)
        engine.add_request(GenerationRequest(id, job.prompt, params, salt))
    outputs: Outputs = [[] for _ in jobs]
    while engine.has_work():
        for id, delta in engine.step().items():
            if isinstance(delta, Exception):
                raise delta
            outputs[id] += delta.token_ids
    return outputs


async def run_worker(worker: Any, jobs: list[Job]) -> Outputs:
    options = {"temperature": 0, "ignore_eos": True, "cache_salt": next(_salts)}
    outputs: Outputs = [[] for _ in jobs]

    async def stream(job: Job, output: list[int]) -> None:
        async for delta in worker.generate(job.prompt, max_tokens=job.max_tokens, **options):
            output += delta.token_ids

    async with anyio.create_task_group() as tasks:
        for job, output in zip(jobs, outputs, strict=True):
            tasks.start_soon(stream, job, output)
    return outputs


def run_generate(model: Any, jobs: list[Job]) -> Outputs:
    """Padded batches. Sorting by output length first spares `generate` most of its wasted steps."""
    outputs: Outputs = [[] for _ in jobs]
    order = sorted(range(len(jobs)), key=lambda index: jobs[index].max_tokens)
    for first in range(0, len(jobs), 16):
        batch = {index: jobs[index] for index in order[first : first + 16]}
        width = max(len(job.prompt) for job in batch.values())
        rows = [[0] * (width - len(job.prompt)) + job.prompt for job in batch.values()]
        prompts = torch.tensor(rows, device=model.device)
        generated = model.generate(
            prompts,
            attention_mask=(prompts != 0).long(),
            max_new_tokens=max(job.max_tokens for job in batch.values()),
            do_sample=False,
            eos_token_id=None,
            pad_token_id=0,
        )
        for row, (index, job) in zip(generated.tolist(), batch.items(), strict=True):
            outputs[index] = row[width : width + job.max_tokens]
    return outputs


@contextmanager
def continuous_batching(model: Any) -> Iterator[Contender]:
    """transformers' own, with prefix sharing, set up before the clock starts.

    Of steps from 64 to 2,048 tokens and pages from 16 to 256, these were fastest in a CPU trial.
    """
    with model.continuous_batching_context_manager(
        generation_config=transformers.GenerationConfig(do_sample=False, eos_token_id=-1),
        continuous_batching_config=transformers.ContinuousBatchingConfig(
            num_blocks=128, max_batch_tokens=64
        ),
    ) as batcher:

        def run(jobs: list[Job]) -> Outputs:
            ids = [batcher.add_request(job.prompt, max_new_tokens=job.max_tokens) for job in jobs]
            results = [batcher.get_result(timeout=600) for _ in jobs]
            outputs = {result.request_id: result.generated_tokens for result in results}
            return [outputs[id] for id in ids]

        yield run


@contextmanager
def launched_worker(model: str, **options: Any) -> Iterator[Contender]:
    with anyio.from_thread.start_blocking_portal() as portal:
        launch = gpu_worker.launch(model, **options)
        with portal.wrap_async_context_manager(launch) as worker:
            yield partial(portal.call, run_worker, worker)


def cpu_seconds_of_others() -> float:
    machine, this = psutil.cpu_times(), psutil.Process()
    ours = [process.cpu_times() for process in (this, *this.children(recursive=True))]
    return machine.user + machine.nice + machine.system - sum(t.user + t.system for t in ours)


def timed(name: str, run: Contender, jobs: list[Job]) -> tuple[float, Outputs]:
    """Torch's threads wait for each other, so a little foreign load can double a time."""
    for _ in range(3):
        others, start = cpu_seconds_of_others(), time.perf_counter()
        outputs = run(jobs)
        seconds = time.perf_counter() - start
        others = cpu_seconds_of_others() - others
        print(f"  {name}: {seconds:.2f} s (other processes: {others:.2f} s)", file=sys.stderr)
        # A long run averages it out, and would cost too much to repeat.
        if others < 0.05 * seconds or seconds > 15:
            break
    return seconds, outputs


def race(contenders: dict[str, Contender], jobs: list[Job], rounds: int) -> Rates:
    """Each contender's tokens per second, in each round."""
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for run in contenders.values():
        run([Job(random_tokens(random.Random("warm-up"), 32), 4)])
    expected = None
    for turn in range(rounds):
        for name in reversed(contenders) if turn % 2 else contenders:
            elapsed, outputs = timed(name, contenders[name], jobs)
            seconds[name].append(elapsed)
            expected = expected or outputs
            # Rounding can flip a near tie, and the rest of that answer with it.
            same = sum(ours == theirs for ours, theirs in zip(expected, outputs, strict=True))
            if same < 0.95 * len(jobs):
                raise RuntimeError(f"only {same} of the {len(jobs)} answers of {name} are the same")
    tokens = sum(job.max_tokens for job in jobs)
    return {name: [tokens / each for each in times] for name, times in seconds.items()}


def first_token_seconds(engine: TorchEngine, rounds: int) -> tuple[list[float], list[float]]:
    """On a miss and on a hit, for 1,024 tokens of prefix and a question of 16."""
    rng = random.Random(0)
    prefix = random_tokens(rng, 1024)
    miss: list[float] = []
    hit: list[float] = []
    for salt in itertools.islice(_salts, rounds):
        for times in (miss, hit):
            job = Job(prefix + random_tokens(rng, 16), 1)
            start = time.perf_counter()
            run_engine(engine, [job], salt)
            times.append(time.perf_counter() - start)
    return miss, hit


def report(
    workload: str, ours: str, theirs: str, ratios: list[float], target: float | None
) -> None:
    ratio = statistics.median(ratios)
    spread = f" ({min(ratios):.2f} to {max(ratios):.2f})" if len(ratios) > 1 else ""
    verdict = "" if target is None else f"{target}, {'met' if ratio >= target else 'MISSED'}"
    print(
        f"| {workload} | {ours} | {theirs} | {ratio:.2f}{spread} | {verdict} |",
        flush=True,
    )


def report_rates(workload: str, rates: Rates, target: float) -> None:
    """The first contender against the best of the others."""
    ours, *theirs = (f"{name} {statistics.median(each):.1f}" for name, each in rates.items())
    ratios = [first / max(others) for first, *others in zip(*rates.values(), strict=True)]
    report(f"{workload}, tokens/s", ours, ", ".join(theirs), ratios, target)


def main() -> None:
    rows = ["mixed", "uniform", "single", "prefix", "trpc"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--only", nargs="+", choices=rows, default=rows)
    parser.add_argument("--rounds", type=int, default=3, help="for all but the long mixed run")
    args = parser.parse_args()

    transformers.logging.disable_progress_bar()
    load = partial(transformers.AutoModelForCausalLM.from_pretrained, args.model, dtype="float32")
    # Room for the workloads, and on a GPU for the other contenders too.
    options = {"device": args.device, "dtype": "float32", "kv_blocks": 2048}
    engine = TorchEngine(args.model, **options)
    ours = partial(run_engine, engine)
    generate = partial(run_generate, load().to(args.device))

    print(f"{args.model} on {args.device}, {torch.get_num_threads()} threads, ", end="")
    print(f"torch {torch.__version__}, transformers {transformers.__version__}\n")
    print("| workload | ours | beside | ratio | target |\n|---|---|---|---|---|")
    if "mixed" in args.only:
        with continuous_batching(load().to(args.device)) as batching:
            contenders = {"engine": ours, "continuous batching": batching, "generate": generate}
            rates = race(contenders, mixed_jobs(random.Random(0)), 1)
        report_rates("64 mixed requests, shared system prompt", rates, 2)
    for row, workload, count in [
        ("uniform", "16 uniform requests", 16),
        ("single", "1 request", 1),
    ]:
        if row in args.only:
            jobs = uniform_jobs(random.Random(0), count)
            report_rates(
                workload, race({"engine": ours, "generate": generate}, jobs, args.rounds), 1
            )
    if "prefix" in args.only:
        miss, hit = first_token_seconds(engine, args.rounds)
        on_hit, on_miss = (f"{statistics.median(times) * 1000:.0f}" for times in (hit, miss))
        ratios = [slow / fast for slow, fast in zip(miss, hit, strict=True)]
        report(
            "first token after a 1,024-token prefix, ms",
            f"hit {on_hit}",
            f"miss {on_miss}",
            ratios,
            5,
        )
    if "trpc" in args.only:
        with launched_worker(args.model, **options) as worker:
            # A difference of 3% needs many rounds. Very short requests leave it nowhere to hide.
            for prompt, output, rounds in ((32, 32, 3), (4, 12, 5)):
                jobs = [Job(random_tokens(random.Random(n), prompt), output) for n in range(16)]
                contenders = {"through trpc": worker, "in-process": ours}
                rates = race(contenders, jobs, rounds * args.rounds)
                report_rates(f"16 streams, {prompt} in and {output} out", rates, 0.97)


if __name__ == "__main__":
    main()
