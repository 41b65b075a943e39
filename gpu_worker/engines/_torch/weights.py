"""The forms that weights take in this rank's share of the model, and loading new ones into them.

Loading a model replaces many of its parameters: by a transposed copy, by one rank's part, by
several joined, and by a packed copy, in that order. Each parameter carries its origins through
that, so an update finds the way from a name to its places.
"""

from collections import defaultdict
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .._weights import WeightLayout

_ORIGINS = "gpu_worker_origins"
# oneDNN chooses a layout for a number of rows. That for a batch serves one row as well.
_ROWS_TO_PACK_FOR = 256


class _Origin(NamedTuple):
    name: str
    transposed: bool = False
    # After any transposing, the parameter holds these spans of one dimension, or else all of it.
    dim: int = 0
    spans: tuple[range, ...] = ()
    first_row: int = 0  # Where that is in the parameter.

    def share_of(self, whole: Tensor) -> Tensor:
        if self.transposed:
            whole = whole.T
        return _select(whole, self.dim, self.spans) if self.spans else whole


def mark_origins(model: nn.Module) -> None:
    """Call this on the model as transformers made it, and again once it has moved to its device."""
    for name, tensor in chain(model.named_parameters(), model.named_buffers()):
        if not hasattr(tensor, _ORIGINS):
            setattr(tensor, _ORIGINS, [_Origin(name)])


def transposed(whole: Tensor) -> nn.Parameter:
    [origin] = _origins(whole)
    return _parameter(whole.T.contiguous(), [origin._replace(transposed=True)])


def part_of(whole: Tensor, dim: int, *spans: range) -> nn.Parameter:
    [origin] = _origins(whole)
    # A copy: a view would keep the whole alive.
    return _parameter(_select(whole, dim, spans), [origin._replace(dim=dim, spans=spans)])


def joined(parts: list[Tensor]) -> nn.Parameter:
    origins, first_row = [], 0
    for part in parts:
        [origin] = _origins(part)
        origins.append(origin._replace(first_row=first_row))
        first_row += len(part)
    return _parameter(torch.cat(parts), origins)


def packed(weight: Tensor) -> nn.Parameter:
    return _parameter(_pack(weight), _origins(weight))


def _origins(tensor: Tensor) -> list[_Origin]:
    return getattr(tensor, _ORIGINS, [])


def _parameter(values: Tensor, origins: list[_Origin]) -> nn.Parameter:
    parameter = nn.Parameter(values, requires_grad=False)
    setattr(parameter, _ORIGINS, origins)
    return parameter


def _select(tensor: Tensor, dim: int, spans: tuple[range, ...]) -> Tensor:
    return tensor.index_select(dim, torch.tensor(list(chain(*spans))))


def _pack(weight: Tensor) -> Tensor:
    values: Tensor = torch.ops.mkldnn._reorder_linear_weight(weight, _ROWS_TO_PACK_FOR)
    return values


class WeightLoader:
    """After the last `load` of an update, and before the model runs, call `finish`."""

    def __init__(self, model: nn.Module, layout: WeightLayout) -> None:
        self.layout = layout
        self._places: defaultdict[str, list[tuple[Tensor, _Origin]]] = defaultdict(list)
        for place in chain(model.parameters(), model.buffers()):
            for origin in _origins(place):
                self._places[origin.name].append((place, origin))
        # A packed weight can only be made anew, so its parts wait here for each other.
        self._waiting: defaultdict[Tensor, dict[int, Tensor]] = defaultdict(dict)

    @torch.no_grad()
    def load(self, name: str, whole: Tensor) -> None:
        # No place, for a bias that another rank adds. Two, for a tied weight that is also packed.
        for place, origin in self._places[name]:
            share = origin.share_of(whole)
            if place.is_mkldnn:
                self._waiting[place][origin.first_row] = share
                if len(self._waiting[place]) == len(_origins(place)):
                    self._repack(place)
            elif len(_origins(place)) > 1:
                place[origin.first_row : origin.first_row + len(share)] = share
            else:
                place.copy_(share)

    @torch.no_grad()
    def finish(self) -> None:
        for place in list(self._waiting):
            self._repack(place)

    def _repack(self, place: Tensor) -> None:
        parts = self._waiting.pop(place)
        if len(_origins(place)) == 1:
            dense = parts[0].to(place.dtype).contiguous()
        else:
            is_whole = len(parts) == len(_origins(place))
            dense = torch.empty(place.shape, dtype=place.dtype) if is_whole else place.to_dense()
            for first_row, part in parts.items():
                dense[first_row : first_row + len(part)] = part
        place.data = _pack(dense)
