"""Whether the engine would compute the same as the model's own code. If not, `ValueError` says why.

The configuration rules out what is known not to work. Then the model shows what its layers ask of
attention, and last it has to give the same logits through the paged cache as by itself.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_MASKED_LM_MAPPING

from .batch import Chunk
from .kv_memory import KVMemory, KVShape
from .runner import ModelRunner

_PLAIN_LAYERS = {"full_attention", "sliding_attention"}
# Their rotation depends on the longest sequence in the batch, so cached keys would go stale.
_LENGTH_DEPENDENT_ROPE = ("dynamic", "longrope")
_REFUSED_SETTINGS = {
    "quantization_config": "its weights are quantised",
    "is_encoder_decoder": "it is an encoder-decoder model",
    "vision_config": "it is a multimodal model",
    "state_size": "it is a state-space model",
    "mamba_d_state": "it has state-space layers",
    "alibi": "it uses ALiBi position biases",
    "attn_logit_softcapping": "it caps its attention scores",
    "attention_chunk_size": "it uses chunked attention",
    "use_bidirectional_attention": "its attention is not causal",
}
_OPTION_NAMES = {"s_aux": "attention sinks", "softcap": "capped scores", "mask": "its own mask"}
_UNDERSTOOD_OPTIONS = {"scaling", "sliding_window", "dropout", "position_ids", "use_cache"}


def check_config(config: Any) -> None:
    for setting, reason in _REFUSED_SETTINGS.items():
        if getattr(config, setting, None):
            raise ValueError(reason)
    # BERT and its kin are in both tables.
    is_encoder = type(config) in MODEL_FOR_MASKED_LM_MAPPING and not getattr(
        config, "is_decoder", False
    )
    if is_encoder or type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise ValueError(f"its type, {config.model_type!r}, is not a causal language model")
    model_class: Any = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    other_layers = set(getattr(config, "layer_types", None) or ()) - _PLAIN_LAYERS
    if other_layers:
        raise ValueError(f"it has layers that are not plain attention: {min(other_layers)}")
    if not model_class.is_backend_compatible():
        raise ValueError(f"transformers cannot replace the attention of {config.model_type!r}")
    rope = getattr(config, "rope_parameters", None) or {}
    for settings in (rope, *rope.values()):
        if isinstance(settings, dict) and settings.get("rope_type") in _LENGTH_DEPENDENT_ROPE:
            raise ValueError(f"its {settings['rope_type']!r} rotary scaling varies with the length")


def windows_of(config: Any) -> list[int | None]:
    """Each layer's sliding window."""
    window = getattr(config, "sliding_window", None) or None
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    return [window if kind == "sliding_attention" else None for kind in kinds]


@torch.inference_mode()
def survey(model: Any, device: torch.device) -> KVShape:
    """What a model that has been switched to our attention needs cached."""
    windows = windows_of(model.config)
    layers: list[int] = []
    shapes: set[tuple[int, int, int, torch.dtype]] = set()

    def record(layer: int, query: Tensor, key: Tensor, value: Tensor, **options: object) -> Tensor:
        for name, option in options.items():
            if name not in _UNDERSTOOD_OPTIONS and option is not None and option is not False:
                raise ValueError(f"its attention needs {_OPTION_NAMES.get(name, repr(name))}")
        # Some models apply their window through a mask, which our attention is never given.
        if (options.get("sliding_window") or None) != windows[layer]:
            raise ValueError("its layers do not tell attention their sliding window")
        layers.append(layer)
        for part in (key, value):
            shapes.add((part.shape[1], query.shape[1] // part.shape[1], part.shape[3], part.dtype))
        return query.new_zeros(1, query.shape[2], query.shape[1], value.shape[3])

    zeros = torch.zeros(1, 1, dtype=torch.long, device=device)
    model(input_ids=zeros, position_ids=zeros, use_cache=False, paged_attention=record)
    if layers != list(range(model.config.num_hidden_layers)):
        raise ValueError("its layers do not each attend exactly once")
    if len(shapes) != 1:
        raise ValueError("its keys and values are not all of one shape")
    return KVShape(len(layers), *shapes.pop())


class OwnLogits(NamedTuple):
    token_ids: list[int]
    logits: Tensor  # For the last of them.


@torch.inference_mode()
def own_logits(model: Any, device: torch.device) -> OwnLogits:
    """What the model computes with its own attention."""
    token_ids = [model.config.vocab_size * step // 7 for step in range(1, 7)]
    output = model(input_ids=torch.tensor([token_ids], device=device), use_cache=False)
    return OwnLogits(token_ids, output.logits[0, -1].float())


def check_logits(module: nn.Module, shape: KVShape, expected: OwnLogits) -> None:
    token_ids, wanted = expected
    if not wanted.isfinite().all():
        raise ValueError(f"its logits are not finite in {shape.dtype}")
    runner = ModelRunner(module, KVMemory(shape, 3, 4, wanted.device))
    runner.run([Chunk(token_ids[:3], 0, [2], 0)])
    # A stranger goes first in the row, to show up a layer that mixes tokens outside attention.
    stranger = Chunk(token_ids[:-3:-1], 0, [1], 0)
    actual = runner.run([stranger, Chunk(token_ids[3:], 3, [2, 0], 1)])[0].float()
    tolerance = 1e-3 if shape.dtype == torch.float32 else 0.2
    if not (actual - wanted).norm() <= tolerance * wanted.norm():
        raise ValueError("its logits through the paged cache differ from those of its own code")
