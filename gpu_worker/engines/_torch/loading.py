"""From a model's name or folder to this rank's share of it, ready to run on the paged cache."""

import logging
import os
import textwrap
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from huggingface_hub.errors import (
    GatedRepoError,
    HFValidationError,
    LocalEntryNotFoundError,
    RepositoryNotFoundError,
)
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from transformers.utils.logging import disable_progress_bar

from ..._text.tokenizer import Tokenizer
from . import tensor_parallel
from .compatibility import adopt_paged_attention, check_config
from .device import choose_dtype
from .kv_memory import KVShape
from .linear import choose_kernels, replace_linear_layers
from .ranks import Ranks

logger = logging.getLogger("gpu_worker")

# Some errors go on to list every model type there is.
_MAX_REASON_LENGTH = 500


@dataclass(frozen=True, slots=True)
class LoadedModel:
    module: Any
    kv_shape: KVShape
    tokenizer: Tokenizer
    vocab_size: int
    context_length: int
    eos_token_ids: frozenset[int]


def load(
    name: str, device: torch.device, dtype: str | None, context_length: int | None, ranks: Ranks
) -> LoadedModel:
    """Any failure is a `ValueError` of one line, whose cause has the details."""
    if ranks.rank:
        # Rank 0 shows the progress of all.
        disable_progress_bar()  # type: ignore[no-untyped-call]
    logger.info("loading %s on %s", name, device)
    with _explained(f"cannot load model {name!r}"):
        config = _read_config(name)
    with _explained(f"cannot serve model {name!r}"):
        check_config(config)
        if ranks.size > 1:
            tensor_parallel.check_divisible(config, ranks.size)
        context_length = _context_length(config, context_length)
    precision = choose_dtype(dtype, device, config.dtype)
    with _explained(f"cannot load the tokenizer of model {name!r}"):
        tokenizer = _read_tokenizer(name)
    with _explained(f"cannot load the weights of model {name!r}"):
        module = _read_weights(name, config, precision)
        replace_linear_layers(module)
        if ranks.size > 1:
            # On the CPU, so that no GPU ever has to hold the whole model.
            tensor_parallel.shard(module, ranks.rank, ranks.size)
        module.to(device)
    with _explained(f"cannot serve model {name!r}"):
        kv_shape = adopt_paged_attention(module, device)
    if device.type == "cpu":
        choose_kernels(module)
    eos = module.generation_config.eos_token_id
    if eos is None:
        eos = tokenizer.eos_token_id
    return LoadedModel(
        module,
        kv_shape,
        Tokenizer(tokenizer, config.vocab_size, context_length),
        config.vocab_size,
        context_length,
        frozenset([eos] if isinstance(eos, int) else eos or ()),
    )


@contextmanager
def _explained(what: str) -> Iterator[None]:
    # The hub, safetensors, tokenizers and each model's code all have errors of their own.
    try:
        yield
    except Exception as error:
        raise ValueError(f"{what}: {_reason(error)}") from error


def _reason(error: BaseException) -> str:
    cause: BaseException | None = error
    while cause is not None:
        if isinstance(cause, GatedRepoError):
            return "it is gated. Accept its terms on the Hugging Face Hub, and set HF_TOKEN"
        if isinstance(cause, RepositoryNotFoundError | HFValidationError):
            return (
                "there is no such folder, and no such model on the Hugging Face Hub. "
                "Check the name, or set HF_TOKEN if the model is private"
            )
        if isinstance(cause, LocalEntryNotFoundError):
            # A mirror may answer for a misspelt name just as it does when it is down.
            return (
                "there is no such folder, and the Hugging Face Hub is out of reach or has no such "
                "model. Check the name, the connection and HF_HUB_OFFLINE"
            )
        cause = cause.__cause__ or cause.__context__
    if "trust_remote_code" in str(error):
        return "it needs code from its own repository, which is never run"
    if isinstance(error, KeyError):
        return f"transformers does not know or cannot find {error}. Check the model's files"
    first_paragraph = str(error).strip().partition("\n\n")[0]
    return textwrap.shorten(first_paragraph, _MAX_REASON_LENGTH) or type(error).__name__


def _read_config(name: str) -> Any:
    if os.path.exists(name) and not os.path.isfile(os.path.join(name, "config.json")):
        raise ValueError("it is not a folder with a config.json. Give one made by save_pretrained")
    if not os.path.exists(name) and (os.path.isabs(name) or name.startswith(".")):
        raise ValueError("there is no such folder")
    return AutoConfig.from_pretrained(name, trust_remote_code=False)


def _read_tokenizer(name: str) -> Any:
    tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    # Without its files, transformers makes a tokenizer that knows no word.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise ValueError("its files are missing")
    return tokenizer


def _read_weights(name: str, config: Any, dtype: torch.dtype) -> Any:
    loaded: Any = AutoModelForCausalLM.from_pretrained(
        name,
        config=config,
        dtype=dtype,
        use_safetensors=True,  # The other format is a pickle.
        trust_remote_code=False,
        output_loading_info=True,
    )
    module, report = loaded
    # transformers would fill the gaps with random numbers.
    if missing := sorted(report["missing_keys"]):
        raise ValueError(f"the files lack {len(missing)} of them, such as {missing[0]}")
    return module.eval().requires_grad_(False)


def _context_length(config: Any, wanted: int | None) -> int:
    limit: int | None = getattr(config, "max_position_embeddings", None)
    if wanted is None:
        if limit is None:
            raise ValueError("its configuration gives no context length. Set context_length")
        return limit
    if limit is not None and wanted > limit:
        raise ValueError(f"its context length is {limit}, less than the {wanted} asked for")
    return wanted
