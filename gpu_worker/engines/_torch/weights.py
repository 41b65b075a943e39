"""Loads new weights into this rank's share of the model.

Loading a model replaces many of its parameters, by a transposed copy or by one rank's part. Each
parameter carries its origin through that, so an update finds the way from a name to its place.
"""

from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._weights import WeightLayout

_ORIGIN = "gpu_worker_origin"


class _Origin(NamedTuple):
    name: str
    transposed: bool = False
    # After any transposing, the parameter holds these spans of one dimension, or else all of it.
    dim: int = 0
    spans: tuple[range, ...] = ()


def mark_origins(model: nn.Module) -> None:
    """Call this on the model as transformers made it."""
    for name, parameter in model.named_parameters():
        setattr(parameter, _ORIGIN, _Origin(name))


def transposed(whole: Tensor) -> nn.Parameter:
    return _derived(whole, whole.T.contiguous(), transposed=True)


def part_of(whole: Tensor, dim: int, *spans: range) -> nn.Parameter:
    # A copy: a view would keep the whole alive.
    return _derived(whole, _select(whole, dim, spans), dim=dim, spans=spans)


def _derived(source: Tensor, values: Tensor, **how: Any) -> nn.Parameter:
    parameter = nn.Parameter(values, requires_grad=False)
    setattr(parameter, _ORIGIN, getattr(source, _ORIGIN)._replace(**how))
    return parameter


def _select(tensor: Tensor, dim: int, spans: tuple[range, ...]) -> Tensor:
    return tensor.index_select(dim, torch.tensor(list(chain(*spans))))


class WeightLoader:
    def __init__(self, model: nn.Module, layout: WeightLayout) -> None:
        self.layout = layout
        origins = {getattr(each, _ORIGIN): each for each in model.parameters()}
        self._places: dict[str, tuple[_Origin, Tensor]] = {
            origin.name: (origin, parameter) for origin, parameter in origins.items()
        }
        self._places |= {name: (_Origin(name), buffer) for name, buffer in model.named_buffers()}

    @torch.inference_mode()
    def load(self, name: str, whole: Tensor) -> None:
        if name not in self._places:
            return  # A bias that only one rank adds.
        origin, place = self._places[name]
        if origin.transposed:
            whole = whole.T
        place.copy_(_select(whole, origin.dim, origin.spans) if origin.spans else whole)
