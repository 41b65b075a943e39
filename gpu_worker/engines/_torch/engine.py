"""The engine itself. A step reads: schedule, run, sample, hand out."""

import logging
import os
import time
from typing import Any

import torch

from ..._text.tokenizer import Prompt
from ..._types import Delta, GenerationRequest, RequestId
from ..._validation import check_count, check_request, check_type
from .batch import Chunk
from .block_cache import BlockCache
from .cache_size import blocks_that_fit
from .device import choose_device, gpu_memory_in_use
from .kv_memory import KVMemory
from .loading import load
from .ranks import Ranks
from .runner import ModelRunner
from .sampling import Draw, sample
from .scheduler import Plan, Scheduler
from .sequence import Sequence

logger = logging.getLogger("gpu_worker")

# Enough prompt tokens in a step to keep the device busy, and few enough that streams keep flowing.
_PREFILL_CHUNK = {"cpu": 256, "cuda": 2048}


class TorchEngine:
    """Continuous batching over a paged prefix cache, for a causal model from transformers.

    If torch.distributed is initialised, every rank must make one with the same arguments. Rank 0
    is then used as an `Engine`, and the others call `follow`.

    Args:
        model: A name on the Hugging Face Hub, or a folder.
        device: `"cpu"`, `"cuda"` or `"cuda:N"`. By default CUDA, if there is any.
        dtype: `"float32"`, `"bfloat16"` or `"float16"`. By default float32 on the CPU, and half
            precision on CUDA.
        max_batch: The most requests that run at once.
        kv_blocks: The cache's size in blocks. By default it follows from the memory.
        block_size: Tokens in a block.
        prefill_chunk: The most prompt tokens in one step.
        context_length: The most tokens in a request, output included. By default the model's.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        device: str | None = None,
        dtype: str | None = None,
        max_batch: int = 64,
        kv_blocks: int | None = None,
        block_size: int = 16,
        prefill_chunk: int | None = None,
        context_length: int | None = None,
    ) -> None:
        check_type("model", model, str, os.PathLike)
        check_count("max_batch", max_batch)
        check_count("block_size", block_size)
        for name, count in [
            ("kv_blocks", kv_blocks),
            ("prefill_chunk", prefill_chunk),
            ("context_length", context_length),
        ]:
            if count is not None:
                check_count(name, count)
        self._name = os.fspath(model)
        self._ranks = Ranks()
        self._device = choose_device(device, self._ranks.local_rank)
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)
        loaded = load(
            os.path.expanduser(self._name), self._device, dtype, context_length, self._ranks
        )
        self._tokenizer = loaded.tokenizer
        self._vocab_size = loaded.vocab_size
        self._context_length = loaded.context_length
        self._eos_token_ids = loaded.eos_token_ids
        self._dtype = str(loaded.kv_shape.dtype).removeprefix("torch.")
        prefill_chunk = prefill_chunk or _PREFILL_CHUNK[self._device.type]
        if kv_blocks is None:
            kv_blocks = self._ranks.minimum(
                blocks_that_fit(loaded, self._device, block_size, max_batch, prefill_chunk)
            )
        memory = KVMemory(loaded.kv_shape, kv_blocks, block_size, self._device)
        self._runner: ModelRunner | None = ModelRunner(loaded.module, memory)
        self._cache = BlockCache(kv_blocks, block_size)
        self._scheduler = Scheduler(self._cache, max_batch, prefill_chunk)
        # Resumed requests that were complete already. The next step reports them.
        self._complete: dict[RequestId, Delta | Exception] = {}
        self._last_plan = Plan()
        self._last_step_seconds = 0.0
        self._steps = 0
        self._completed_requests = 0
        self._generated_tokens = 0
        self._ranks_in_step = False
        logger.info("%s is ready: %s, %d blocks of cache", self._name, self._dtype, kv_blocks)

    def tokenize(self, prompt: Prompt) -> list[int]:
        """Token ids for text, for chat messages (through the chat template), or for token ids."""
        return self._tokenizer.encode(prompt)

    def info(self) -> dict[str, Any]:
        return {
            "model": self._name,
            "device": str(self._device),
            "dtype": self._dtype,
            "context_length": self._context_length,
            "block_size": self._cache.block_size,
            "ranks": self._ranks.size,
        }

    def add_request(self, request: GenerationRequest) -> None:
        self._open_runner()
        if self._ranks.rank:
            raise RuntimeError(f"only rank 0 takes requests: call follow() on {self._ranks.rank}")
        check_request(request, self._vocab_size, self._context_length)
        if request.id in self._scheduler or request.id in self._complete:
            raise ValueError(f"request id {request.id!r} is already in use: choose another")
        sequence = Sequence(
            request, self._tokenizer.decode, self._eos_token_ids, self._context_length
        )
        if sequence.finish_reason:
            self._complete[request.id] = Delta("", [], sequence.finish_reason)
            return
        # The last token is never fed back, so it takes no room.
        capacity = self._cache.num_blocks * self._cache.block_size
        if sequence.max_length - 1 > capacity:
            raise ValueError(
                f"the request is too long for the cache: the prompt has {sequence.prompt_length} "
                f"tokens and the output may have {sequence.max_length - sequence.prompt_length}, "
                f"but the cache holds {capacity}. Shorten the prompt, lower max_tokens, or raise "
                "kv_blocks"
            )
        self._scheduler.add(sequence)

    def abort_request(self, id: RequestId) -> None:
        self._scheduler.remove(id)
        self._complete.pop(id, None)

    def has_work(self) -> bool:
        return bool(self._scheduler or self._complete)

    @torch.inference_mode()
    def step(self) -> dict[RequestId, Delta | Exception]:
        runner = self._open_runner()
        started = time.perf_counter()
        results, self._complete = self._complete, {}
        self._completed_requests += len(results)
        plan = self._scheduler.schedule()
        if plan.batch:
            logits = self._run_on_all_ranks(runner, plan.batch)
            self._cache.release_duplicates()
            draws = [Draw(each.params, each.seed, len(each.token_ids)) for each in plan.sampled]
            for sequence, token_id in zip(plan.sampled, sample(logits, draws), strict=True):
                results[sequence.id] = self._hand_out(sequence, token_id)
        self._steps += 1
        self._last_plan = plan
        self._last_step_seconds = time.perf_counter() - started
        return results

    def follow(self) -> None:
        """On a rank other than 0: compute what rank 0 sends, and return when it closes."""
        runner = self._open_runner()
        if not self._ranks.rank:
            raise RuntimeError("rank 0 leads: follow() is for the other ranks")
        while (batch := self._ranks.receive()) is not None:
            runner.run(batch)

    def stats(self) -> dict[str, Any]:
        """The counts of scheduled work are the last step's, or 0 if no request is left of it."""
        scheduler, cache = self._scheduler, self._cache
        plan = self._last_plan if scheduler.running else Plan()
        lookups = cache.reused_blocks + cache.missed_blocks
        return {
            "iter": self._steps,
            "iterLatencyMS": self._last_step_seconds * 1000,
            "timestamp": time.time(),
            "numActiveRequests": len(scheduler.running),
            "maxNumActiveRequests": scheduler.max_batch,
            "numQueuedRequests": len(scheduler.queued),
            "numCompletedRequests": self._completed_requests,
            "gpuMemUsage": gpu_memory_in_use(self._device),
            "numPromptTokens": scheduler.prompt_tokens,
            "numGeneratedTokens": self._generated_tokens,
            "numPreemptions": scheduler.preemptions,
            "numPrefixQueryTokens": scheduler.prompt_tokens,
            "numPrefixHitTokens": scheduler.cached_tokens,
            "inflightBatchingStats": {
                "numScheduledRequests": len(plan.batch),
                "numContextRequests": plan.prefill_requests,
                "numGenRequests": len(plan.batch) - plan.prefill_requests,
                "numPausedRequests": len(scheduler.paused),
                "numCtxTokens": plan.prefill_tokens,
            },
            "kvCacheStats": {
                "maxNumBlocks": cache.num_blocks,
                "freeNumBlocks": cache.free_blocks,
                "usedNumBlocks": cache.num_blocks - cache.free_blocks,
                "tokensPerBlock": cache.block_size,
                "allocTotalBlocks": cache.new_blocks + cache.reused_blocks,
                "allocNewBlocks": cache.new_blocks,
                "reusedBlocks": cache.reused_blocks,
                "missedBlocks": cache.missed_blocks,
                "cacheHitRate": cache.reused_blocks / lookups if lookups else 0.0,
            },
        }

    def take_kv_cache_events(self) -> list[dict[str, Any]]:
        return self._cache.events.take()

    def close(self) -> None:
        """Release the model and the cache, and let the other ranks go. Twice is fine."""
        self._runner = None
        self._complete.clear()
        self._scheduler.clear()
        # After a step that failed, the followers are in its collectives and would never hear.
        self._ranks.close(tell_followers=not self._ranks.rank and not self._ranks_in_step)
        if self._device.type == "cuda":
            torch.cuda.empty_cache()

    def _open_runner(self) -> ModelRunner:
        if self._runner is None:
            raise RuntimeError(f"the engine for {self._name!r} is closed")
        return self._runner

    def _run_on_all_ranks(self, runner: ModelRunner, batch: list[Chunk]) -> torch.Tensor:
        self._ranks_in_step = True
        self._ranks.send(batch)
        logits = runner.run(batch)
        self._ranks_in_step = False
        return logits

    def _hand_out(self, sequence: Sequence, token_id: int | None) -> Delta | Exception:
        if token_id is None:
            self._scheduler.remove(sequence.id)
            # A NaN spreads to the earlier tokens of its chunk, which others would go on reusing.
            self._cache.evict_unheld()
            return FloatingPointError(
                f"the model's logits for token {len(sequence.token_ids)} are not finite in "
                f"{self._dtype}: serve it in bfloat16 or float32, or check its weights"
            )
        delta = sequence.append(token_id)
        self._generated_tokens += 1
        if delta.finish_reason:
            self._scheduler.remove(sequence.id)
            self._completed_requests += 1
        return delta
