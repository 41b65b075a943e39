"""llama.cpp's server as a contender, on a float32 copy of a Llama model."""

import json
import socket
import subprocess
import tempfile
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any

import gguf
import torch

from .race import Contender, Job, Outputs

_SLOTS, _TOKENS_IN_A_SLOT = 32, 1280


def write_gguf(model: Any, path: str) -> None:
    config = model.config
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    # Only ids go in and out. To ignore an end token llama.cpp bans it, so that is a spare one.
    writer.add_tokenizer_model("llama")
    writer.add_token_list([f"t{id}" for id in range(config.vocab_size - 1)] + ["<0x0A>"])
    writer.add_eos_token_id(config.vocab_size - 1)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            # llama.cpp rotates neighbours, where transformers pairs the two halves of a head.
            weight = (
                weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
            )
        writer.add_tensor(names.get_name(name, [".weight"]), weight.detach().float().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@contextmanager
def llama_server(model: Any) -> Iterator[Contender]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory() as folder:
        write_gguf(model, f"{folder}/model.gguf")
        options = (
            f"--host 127.0.0.1 --port {port} --offline --threads {torch.get_num_threads()} "
            f"--parallel {_SLOTS} --ctx-size {_SLOTS * _TOKENS_IN_A_SLOT} --cache-ram 0 "
            "--cache-type-k f32 --cache-type-v f32"
        )
        command = ["llama-server", "--model", f"{folder}/model.gguf", *options.split()]
        with (
            subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server,
            ThreadPoolExecutor(1) as reader,
        ):
            try:
                _wait_listening(server.stderr)
                reader.submit(server.stderr.read)  # A full pipe would stop the server.
                yield partial(_run, f"http://127.0.0.1:{port}/completion")
            finally:
                server.kill()


def _wait_listening(log: Iterator[str]) -> None:
    lines = []
    for line in log:
        if "server is listening" in line:
            return
        lines.append(line)
    raise RuntimeError(f"llama-server exited:\n{''.join(lines[-20:])}")


def _run(url: str, jobs: list[Job]) -> Outputs:
    def complete(job: Job) -> list[int]:
        body = {"prompt": job.prompt, "n_predict": job.max_tokens, "return_tokens": True}
        body |= {"samplers": ["top_k"], "top_k": 1, "ignore_eos": True, "cache_prompt": False}
        with direct.open(url, json.dumps(body).encode()) as response:
            return json.load(response)["tokens"]

    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with ThreadPoolExecutor(len(jobs)) as callers:
        return list(callers.map(complete, jobs))
