"""How many blocks the cache gets, when the user does not say."""

import os

import torch

from ..._types import SamplingParams
from .._sampling import Draw, sample
from .batch import Chunk
from .kv_memory import KVMemory
from .loading import LoadedModel
from .runner import ModelRunner

_CPU_CACHE_BYTES = 4 << 30
# The rest of a GPU's free memory covers fragmentation and the libraries' workspaces.
_CUDA_SHARE = 0.9
# For the blocks that a decoding group gathers, and their copy in float32.
_CUDA_RESERVE_BYTES = 512 << 20
_MAX_BLOCKS = 1 << 18


def blocks_that_fit(
    model: LoadedModel, device: torch.device, block_size: int, max_batch: int, prefill_chunk: int
) -> int:
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        run_largest_step(model, device, block_size, max_batch, prefill_chunk)
        working = torch.cuda.max_memory_allocated(device) - torch.cuda.memory_allocated(device)
        torch.cuda.empty_cache()
        budget = (
            int(torch.cuda.mem_get_info(device)[0] * _CUDA_SHARE) - working - _CUDA_RESERVE_BYTES
        )
    else:
        budget = min(
            _CPU_CACHE_BYTES, os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 4
        )
    blocks = budget // (block_size * model.kv_shape.bytes_per_token)
    if blocks < 1:
        raise ValueError(
            f"the model leaves no memory on {device} for the cache: "
            "lower context_length, prefill_chunk or max_batch, or use more ranks"
        )
    # A tiny model would get millions, more than its bookkeeping is worth.
    return min(blocks, _MAX_BLOCKS)


@torch.inference_mode()
def run_largest_step(
    model: LoadedModel, device: torch.device, block_size: int, max_batch: int, prefill_chunk: int
) -> None:
    """A full batch at the end of the context, with one block standing in for all of the cache."""
    runner = ModelRunner(model.module, KVMemory(model.kv_shape, 1, block_size, device))
    end = model.context_length
    blocks = [0] * -(-end // block_size)
    lengths = [min(prefill_chunk, end)] + [1] * max_batch
    logits = runner.run([Chunk([0] * length, end - length, blocks, 1) for length in lengths])
    sample(logits, [Draw(SamplingParams(top_k=2, top_p=0.9), 0, end)] * len(lengths))
