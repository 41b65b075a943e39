"""The model's linear layers, multiplied in whichever way is fastest on this processor.

With the few rows of a decoding step, the BLAS's speed depends on how the product is written, by a
factor of two or more, and the best way differs between processors. So it is measured at load.
"""

import math
import time
from bisect import bisect_left
from collections.abc import Callable

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from .weights import transposed

Kernel = Callable[[Tensor, Tensor], Tensor]

# Mostly not round numbers, which flatter some kernels: a batch can have any size.
_MEASURED_ROWS = (1, 2, 7, 27, 77)
# Each trial reads different weights, as a step does: one layer alone would sit in the CPU's cache.
_TRIAL_BYTES = 8 << 20
_TRIALS = 3


def _weight_last(rows: Tensor, weight: Tensor) -> Tensor:
    return nn.functional.linear(rows, weight)


def _weight_first(rows: Tensor, weight: Tensor) -> Tensor:
    return torch.mm(weight, rows.T).T.contiguous()


def _weight_split(rows: Tensor, weight: Tensor) -> Tensor:
    """One product for each thread, which some libraries fail to arrange for few rows."""
    parts = math.gcd(weight.shape[0], torch.get_num_threads())
    products = torch.bmm(rows.expand(parts, -1, -1), weight.reshape(parts, -1, weight.shape[1]).mT)
    return products.transpose(0, 1).flatten(1)


_KERNELS = (_weight_last, _weight_first, _weight_split)


class Linear(nn.Module):
    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.weight = weight  # [outputs, inputs]
        self.bias = bias
        self.kernels: list[Kernel] = []  # For each of `_MEASURED_ROWS`, once measured.

    def forward(self, hidden: Tensor) -> Tensor:
        bucket = bisect_left(_MEASURED_ROWS, hidden.shape[-2])
        if bucket >= len(self.kernels):
            return nn.functional.linear(hidden, self.weight, self.bias)
        output = self.kernels[bucket](hidden.flatten(0, -2), self.weight)
        if self.bias is not None:
            output += self.bias
        return output.view(*hidden.shape[:-1], output.shape[-1])


def replace_linear_layers(model: nn.Module) -> None:
    """Give `nn.Linear` and GPT-2's transposed `Conv1D` one form, to be split and measured."""
    for parent in list(model.modules()):
        for name, child in list(parent.named_children()):
            # A subclass may compute something else.
            if type(child) is nn.Linear:
                setattr(parent, name, Linear(child.weight, child.bias))
            elif type(child) is Conv1D:
                setattr(parent, name, Linear(transposed(child.weight), child.bias))


@torch.inference_mode()
def choose_kernels(model: nn.Module) -> None:
    layers = [module for module in model.modules() if isinstance(module, Linear)]
    trials = _trials([layer.weight for layer in layers])
    if not trials:
        return  # In so small a model the calls cost more than the arithmetic.
    kernels = []
    turn = 0
    for count in _MEASURED_ROWS:
        costs: list[tuple[float, Kernel]] = []
        for kernel in _KERNELS * _TRIALS:
            costs.append((_cost(kernel, count, trials[turn % len(trials)]), kernel))
            turn += 1
        kernels.append(min(costs, key=lambda cost: cost[0])[1])
    for layer in layers:
        layer.kernels = kernels


def _trials(weights: list[Tensor]) -> list[list[Tensor]]:
    """Pieces of the commonest shape of weight, so that all trials do the same work."""
    by_shape: dict[torch.Size, list[Tensor]] = {}
    for weight in weights[:-1]:  # The last is the output head, which is like no other.
        by_shape.setdefault(weight.shape, []).append(weight)
    alike = max(by_shape.values(), key=lambda group: len(group) * group[0].nbytes, default=[])
    if not alike:
        return []
    pieces = [weight[: max(1, _TRIAL_BYTES // weight[0].nbytes)] for weight in alike]
    size = max(1, _TRIAL_BYTES // pieces[0].nbytes)
    return [pieces[end - size : end] for end in range(size, len(pieces) + 1, size)]


def _cost(kernel: Kernel, count: int, weights: list[Tensor]) -> float:
    rows = weights[0].new_ones(count, weights[0].shape[1])
    start = time.perf_counter()
    for weight in weights:
        kernel(rows, weight)
    return time.perf_counter() - start
