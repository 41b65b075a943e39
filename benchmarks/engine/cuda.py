"""The torch engine on a GPU, at Llama-8B's shapes: `python -m benchmarks.engine.cuda`.

The weights are random, so nothing is downloaded. It needs 60 GB of GPU memory, and 16 GB of space
for temporary files. `TRITON_INTERPRET=1` with `--device cpu` runs the same code on a tiny model.
That checks the benchmark, and its figures mean nothing.

A decode step must read each weight, and each cached key and value, once. Those bytes over the
step's time, Python's part included, are what it reaches of the memory's bandwidth.
"""

import argparse
import gc
import os
import random
import statistics
import tempfile
import time
from contextlib import closing
from functools import partial
from typing import Any, NamedTuple

import tokenizers
import torch
import transformers

from gpu_worker import GenerationRequest, SamplingParams
from gpu_worker.engines import TorchEngine

from .contenders import run_engine
from .race import TABLE_HEAD, WORKLOADS, Job, Outputs, race, random_tokens, report_rates

WORKLOAD = "32 requests that share a prefix"
TARGET = 3
_BLOCK_SIZE = 16


class Scale(NamedTuple):
    config: dict[str, int]
    dtype: str
    requests: int  # Of the workload's.
    decodes: list[tuple[int, int]]  # Sequences, and the tokens that each starts with.
    steps: int
    rounds: int


LLAMA_8B = {
    "vocab_size": 128_256,
    "hidden_size": 4096,
    "intermediate_size": 14_336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}
TINY = {
    "vocab_size": 20_000,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
}
SCALES = {
    "cuda": Scale(LLAMA_8B, "bfloat16", 32, [(1, 2048), (32, 300), (64, 2048)], 20, 3),
    "cpu": Scale(TINY, "float32", 2, [(1, 40), (3, 100)], 3, 1),
}


def random_model(scale: Scale, device: str, folder: str) -> Any:
    """Made on the device, where it takes seconds, and saved in `folder` for the engine."""
    config = transformers.LlamaConfig(**scale.config, max_position_embeddings=8192)
    torch.manual_seed(0)
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=scale.dtype)
    model.save_pretrained(folder, max_shard_size="4GB")
    words = tokenizers.models.WordLevel({f"t{id}": id for id in range(config.vocab_size)}, "t0")
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(words))
    tokenizer.save_pretrained(folder)
    return model.eval()


def generate_at_once(model: Any, jobs: list[Job]) -> Outputs:
    """One padded batch. On a GPU a step costs much the same at any size, so fewer steps win."""
    width = max(len(job.prompt) for job in jobs)
    rows = [[0] * (width - len(job.prompt)) + job.prompt for job in jobs]
    prompts = torch.tensor(rows, device=model.device)
    generated = model.generate(
        prompts,
        attention_mask=(prompts != 0).long(),
        max_new_tokens=max(job.max_tokens for job in jobs),
        do_sample=False,
        eos_token_id=None,
        pad_token_id=0,
    )
    answers = zip(generated[:, width:].tolist(), jobs, strict=True)
    return [answer[: job.max_tokens] for answer, job in answers]


def copy_bandwidth(device: str) -> float:
    """Bytes read and written in a second by a large copy, which is about the most to be had."""
    source = torch.ones(1 << (30 if device == "cuda" else 24), dtype=torch.uint8, device=device)
    target = source.clone()
    target[0].item()  # Waits for the device.
    start = time.perf_counter()
    for _ in range(50):
        target.copy_(source)
    target[0].item()
    return 50 * 2 * source.nbytes / (time.perf_counter() - start)


def rated_bandwidth() -> float:
    card = torch.cuda.get_device_properties(0)
    # The clock is in kHz and the bus in bits, and there are two transfers in a cycle.
    return float(2 * card.memory_clock_rate * 1000 * card.memory_bus_width / 8)


def bytes_of_a_step(model: Any, cached_tokens: int) -> int:
    config = model.config
    # Of the embedding, a step reads only a row for each sequence.
    weights = sum(p.nbytes for p in model.parameters()) - model.get_input_embeddings().weight.nbytes
    per_token = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
    return int(weights + cached_tokens * per_token * model.dtype.itemsize)


def time_decoding(engine: TorchEngine, count: int, length: int, steps: int) -> tuple[float, int]:
    """The median seconds of a step in which all sequences decode, and the tokens cached then."""
    rng = random.Random(f"{count} of {length}")
    # Early sequences decode while the later ones are read in, and none may finish meanwhile.
    params = SamplingParams(max_tokens=2 * count + steps + 2, temperature=0, ignore_eos=True)
    for id in range(count):
        engine.add_request(GenerationRequest(id, random_tokens(rng, length), params))
    cached = count * length
    while (decoding := len(engine.step())) < count:
        if not engine.has_work():
            raise RuntimeError(f"{count} sequences of {length} tokens never decoded together")
        cached += decoding
    seconds = []
    for _ in range(steps):
        start = time.perf_counter()
        deltas = engine.step().values()  # It waits for the device, to get the tokens.
        seconds.append(time.perf_counter() - start)
        if sum(not isinstance(delta, Exception) for delta in deltas) != count:
            raise RuntimeError(f"a step did not decode all {count} sequences: {list(deltas)}")
    for id in range(count):
        engine.abort_request(id)
    return statistics.median(seconds), cached + count * steps // 2


def measure(model: Any, folder: str, device: str, attention: str, bandwidth: float) -> None:
    scale = SCALES[device]
    jobs = WORKLOADS[WORKLOAD][: scale.requests]
    tokens = max(count * (length + 2 * count + 64) for count, length in scale.decodes)
    options = {"block_size": _BLOCK_SIZE, "kv_blocks": max(256, tokens // _BLOCK_SIZE)}
    engine = TorchEngine(folder, device=device, dtype=scale.dtype, attention=attention, **options)
    with closing(engine):
        if (used := engine.info()["attention"]) != attention:
            raise RuntimeError(f"the engine fell back from {attention}'s attention to {used}'s")
        contenders = {
            "engine": partial(run_engine, engine),
            "generate": partial(generate_at_once, model),
        }
        # Triton compiles, and cuDNN plans, for each new shape.
        for run in contenders.values():
            run(jobs)
        rates = race(contenders, jobs, scale.rounds, same_tokens=scale.dtype == "float32")
        print(f'\nattention="{attention}"\n\n{TABLE_HEAD}')
        workload = WORKLOAD.replace("32", str(len(jobs)))
        report_rates(workload, rates, TARGET if device == "cuda" else None)
        print("\n| decode step | ms | GB read | GB/s | of the bandwidth |\n|---|--:|--:|--:|--:|")
        for count, length in scale.decodes:
            seconds, cached = time_decoding(engine, count, length, scale.steps)
            read = bytes_of_a_step(model, cached)
            print(
                f"| {count} sequences of {length:,} | {seconds * 1e3:.1f} | {read / 1e9:.3g} "
                f"| {read / seconds / 1e9:.4g} | {read / seconds / bandwidth:.0%} |",
                flush=True,
            )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    both = ["triton", "torch"]
    parser.add_argument("--device", choices=SCALES, default="cuda")
    parser.add_argument("--attention", nargs="+", choices=both, default=both)
    args = parser.parse_args()
    on_gpu = args.device == "cuda"
    if on_gpu and not torch.cuda.is_available():
        parser.error("torch sees no GPU here. --device cpu checks the benchmark on a tiny model")
    if not on_gpu and "triton" in args.attention and os.environ.get("TRITON_INTERPRET") != "1":
        parser.error("Triton runs on the CPU only with TRITON_INTERPRET=1")

    transformers.logging.disable_progress_bar()
    name = torch.cuda.get_device_name(0) if on_gpu else "A tiny model on the CPU"
    print(f"{name}, torch {torch.__version__}, transformers {transformers.__version__}")
    copied = copy_bandwidth(args.device)
    bandwidth = rated_bandwidth() if on_gpu else copied
    print(f"The bandwidth is {bandwidth / 1e9:,.0f} GB/s, and a copy reaches {copied / 1e9:,.0f}.")
    with tempfile.TemporaryDirectory() as folder:
        model = random_model(SCALES[args.device], args.device, folder)
        for attention in args.attention:
            measure(model, folder, args.device, attention, bandwidth)
            gc.collect()  # A cycle of references may still hold the last engine's weights.


if __name__ == "__main__":
    main()
