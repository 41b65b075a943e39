"""The ways to get a list of jobs answered: ours, transformers' and vLLM's."""

import itertools
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import anyio
import anyio.from_thread
import torch
import transformers

import gpu_worker
import trpc
from gpu_worker import GenerationRequest, SamplingParams

from .race import Contender, Job, Outputs

salts = map(str, itertools.count())


def run_engine(engine: Any, jobs: list[Job], salt: str | None = None) -> Outputs:
    salt = salt or next(salts)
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
    options = {"temperature": 0, "ignore_eos": True, "cache_salt": next(salts)}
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


class Vllm:
    """vLLM's own `LLM.generate`, with its scheduler in the caller's process."""

    def __init__(self, model: str, options: dict[str, Any]) -> None:
        os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
        os.environ["VLLM_LOGGING_STREAM"] = "ext://sys.stderr"
        import vllm

        self._llm = vllm.LLM(model, **options)
        self._sampling = partial(vllm.SamplingParams, temperature=0, ignore_eos=True)

    def run(self, jobs: list[tuple[list[int], int]]) -> Outputs:
        self._llm.reset_prefix_cache()
        prompts = [{"prompt_token_ids": prompt} for prompt, _ in jobs]
        params = [self._sampling(max_tokens=max_tokens) for _, max_tokens in jobs]
        answers = self._llm.generate(prompts, params, use_tqdm=False)
        return [list(answer.outputs[0].token_ids) for answer in answers]


@contextmanager
def vllm_apart(model: str, dtype: str) -> Iterator[Contender]:
    """In a process of its own, since vLLM changes the environment and torch's settings."""
    options = {"dtype": dtype, "enforce_eager": True, "max_model_len": 2048}
    with trpc.spawn(Vllm, args=(model, options), one_thread=True) as vllm:
        yield lambda jobs: vllm.run([tuple(job) for job in jobs]).remote()
