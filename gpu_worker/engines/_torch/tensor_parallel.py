"""Cuts a model down to one rank's share of its heads, its MLP and its vocabulary.

Shares need not be equal: three key heads go two and one. With more ranks than key heads, each key
head is copied to several ranks, which divide its query heads.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .communicator import Communicator
from .linear import Linear
from .weights import part_of

# A wrong split gives plausible nonsense, so only layouts that are tested against one rank pass.
FAMILIES = ("gemma", "gpt2", "llama", "mistral", "qwen2", "qwen3")


def check_divisible(config: Any, size: int) -> None:
    if config.model_type not in FAMILIES:
        raise ValueError(
            f"models of type {config.model_type!r} run on one rank only "
            f"(these can be split: {', '.join(FAMILIES)})"
        )
    if size > config.num_attention_heads:
        raise ValueError(
            f"its {config.num_attention_heads} attention heads are too few for {size} ranks"
        )


def shard(model: Any, communicator: Communicator) -> None:
    config, rank, size = model.config, communicator.rank, communicator.size
    heads = config.num_attention_heads
    own_heads = _share_of_heads(heads, getattr(config, "num_key_value_heads", heads), rank, size)
    if config.model_type == "gpt2":
        for block in model.transformer.h:
            _shard_fused_attention(block.attn, own_heads[0])
            _shard_mlp(block.mlp, ["c_fc"], "c_proj", rank, size)
    else:
        for layer in model.model.layers:
            _shard_attention(layer.self_attn, *own_heads)
            _shard_mlp(layer.mlp, ["gate_proj", "up_proj"], "down_proj", rank, size)
    _shard_vocabulary(model, rank, size)
    for module in model.modules():
        if isinstance(module, _Collective):
            module.communicator = communicator


def _share(total: int, rank: int, size: int) -> range:
    return range(total * rank // size, total * (rank + 1) // size)


def _share_of_heads(heads: int, key_heads: int, rank: int, size: int) -> tuple[range, range]:
    """This rank's query heads and key heads."""
    group = heads // key_heads
    if size <= key_heads:
        keys = _share(key_heads, rank, size)
        return _scaled(keys, group), keys
    key = next(key for key in range(key_heads) if rank in _share(size, key, key_heads))
    peers = _share(size, key, key_heads)
    within = _share(group, rank - peers.start, len(peers))
    return range(key * group + within.start, key * group + within.stop), range(key, key + 1)


def _scaled(span: range, factor: int) -> range:
    return range(span.start * factor, span.stop * factor)


def _shard_attention(attention: Any, queries: range, keys: range) -> None:
    _keep_outputs(attention.q_proj, _scaled(queries, attention.head_dim))
    _keep_outputs(attention.k_proj, _scaled(keys, attention.head_dim))
    _keep_outputs(attention.v_proj, _scaled(keys, attention.head_dim))
    attention.o_proj = _SummedLinear(attention.o_proj, _scaled(queries, attention.head_dim))
    attention.num_key_value_groups = len(queries) // len(keys)


def _shard_fused_attention(attention: Any, heads: range) -> None:
    own, width = _scaled(heads, attention.head_dim), attention.embed_dim
    thirds = (range(at + own.start, at + own.stop) for at in (0, width, 2 * width))
    _keep_outputs(attention.c_attn, *thirds)
    attention.c_proj = _SummedLinear(attention.c_proj, own)
    attention.split_size, attention.num_heads = len(own), len(heads)


def _shard_mlp(mlp: Any, widening: list[str], narrowing: str, rank: int, size: int) -> None:
    last = getattr(mlp, narrowing)
    own = _share(last.weight.shape[1], rank, size)
    for name in widening:
        _keep_outputs(getattr(mlp, name), own)
    setattr(mlp, narrowing, _SummedLinear(last, own))


def _shard_vocabulary(model: Any, rank: int, size: int) -> None:
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    shares = [_share(head.weight.shape[0], peer, size) for peer in range(size)]
    tied = embedding.weight is head.weight
    _keep_outputs(head, shares[rank])
    embedding.weight = head.weight if tied else part_of(embedding.weight, 0, shares[rank])
    embedding.padding_idx = None  # It matters only to gradients, and may lie outside the share.
    model.set_input_embeddings(_SummedEmbedding(embedding, shares[rank]))
    model.set_output_embeddings(_GatheredHead(head, [len(share) for share in shares]))


def _keep_outputs(linear: Linear, *spans: range) -> None:
    linear.weight = part_of(linear.weight, 0, *spans)
    if linear.bias is not None:
        linear.bias = part_of(linear.bias, 0, *spans)


class _Collective(nn.Module):
    """A layer that all ranks compute together."""

    communicator: Communicator


class _SummedLinear(_Collective):
    """A linear layer of which each rank has some of the inputs."""

    def __init__(self, whole: Linear, inputs: range) -> None:
        super().__init__()
        # The rank with the first input adds the bias, so that the sum has it once.
        self.part = Linear(part_of(whole.weight, 1, inputs), None if inputs.start else whole.bias)

    def forward(self, hidden: Tensor) -> Tensor:
        output: Tensor = self.part(hidden)
        if output.numel():
            dist.all_reduce(output, group=self.communicator.model_group)
        return output


class _SummedEmbedding(_Collective):
    """An embedding of which each rank has some of the tokens."""

    def __init__(self, part: nn.Module, token_ids: range) -> None:
        super().__init__()
        self.part = part
        self._token_ids = token_ids

    def forward(self, token_ids: Tensor) -> Tensor:
        foreign = (token_ids < self._token_ids.start) | (token_ids >= self._token_ids.stop)
        output: Tensor = self.part((token_ids - self._token_ids.start).masked_fill_(foreign, 0))
        dist.all_reduce(
            output.masked_fill_(foreign[..., None], 0), group=self.communicator.model_group
        )
        return output


class _GatheredHead(_Collective):
    """An output layer of which each rank has some of the tokens."""

    def __init__(self, part: Linear, widths: list[int]) -> None:
        super().__init__()
        self.part = part
        self._widths = widths

    def forward(self, hidden: Tensor) -> Tensor:
        own = self.part(hidden)
        # Collectives take tensors of one size.
        padded = nn.functional.pad(own, (0, max(self._widths) - own.shape[-1]))
        parts = [torch.empty_like(padded) for _ in self._widths]
        if padded.numel():
            dist.all_gather(parts, padded, self.communicator.model_group)
        return torch.cat([p[..., :width] for p, width in zip(parts, self._widths, strict=True)], -1)
