"""An array or a tensor that stands twice in a value travels once, and arrives tied."""

import numpy as np
import pytest

import trpc

from .trips import decode, encode, exactly, trip


@pytest.mark.parametrize("size", [3, 5000, 300_000])
def test_an_array_travels_once_however_it_is_repeated(size):
    array, other = np.arange(size), np.arange(size)
    value = {"a": [np.zeros(0), np.int8(1), array], "rows": [{"x": array}] * 20, "b": array[:]}
    arrived = trip(value | {"other": other, "views": [array[1:], array[1:], array[::-1]]})
    first = arrived["a"][2]
    assert len(encode(value)) < 2 * array.nbytes + 300
    assert all(row["x"] is first for row in arrived["rows"])
    assert arrived["b"] is not first
    assert np.shares_memory(arrived["b"], first)
    assert np.shares_memory(*arrived["views"][:2])
    assert not np.shares_memory(arrived["other"], first)
    assert exactly(arrived["views"]) == exactly([array[1:], array[1:], array[::-1]])


def test_the_same_memory_in_another_shape_order_or_dtype_is_another_array():
    square = np.arange(4).reshape(2, 2).copy()
    value = [square, square.T, square.reshape(4), square.view("f8"), square[::-1]]
    assert exactly(trip(value)) == exactly(value)


def test_arrays_that_live_only_while_they_are_encoded_are_not_mistaken_for_each_other():
    class Fill:
        def __init__(self, number):
            self.number = number

    trpc.register(Fill, encode=lambda fill: np.full(3, fill.number), decode=lambda a: int(a[0]))
    assert trip([Fill(1), [Fill(2)], {"k": Fill(3)}]) == [1, [2], {"k": 3}]


def test_repeats_count_against_the_size_of_a_message_on_both_sides():
    value = [np.zeros(1000, "u1")] * 10
    with pytest.raises(trpc.RPCEncodeError, match="max_message_size"):
        encode(value, max_message_size=5000)
    with pytest.raises(trpc.RPCEncodeError, match="max_message_size"):
        decode(encode(value), max_message_size=5000)


@pytest.mark.worker
def test_tied_weights_arrive_tied_and_each_keeps_its_own_flags():
    torch = pytest.importorskip("torch")
    model = torch.nn.Sequential(torch.nn.Linear(99, 99, False), torch.nn.Linear(99, 99, False))
    model[1].weight = weight = model[0].weight
    value = [*model.state_dict().values(), weight, weight, weight.T, weight.detach().neg()]
    first, second, parameter, again, transposed, negated = trip(value)
    assert first.data_ptr() == second.data_ptr() == parameter.data_ptr()
    assert again is parameter
    assert (first.requires_grad, parameter.requires_grad) == (False, True)
    assert type(parameter) is torch.nn.Parameter
    assert torch.equal(transposed, weight.T)
    assert torch.equal(negated, -weight)
    number = torch.tensor([1j])
    assert [each.item() for each in trip([number, number.conj()])] == [1j, -1j]


@pytest.mark.worker
def test_the_end_of_a_graph_arrives_unable_to_go_backward_and_a_leaf_able():
    torch = pytest.importorskip("torch")
    leaf = torch.ones(3, requires_grad=True)
    arrived, loss = trip([leaf, leaf.sum()])
    assert arrived.requires_grad
    with pytest.raises(RuntimeError, match="does not require grad"):
        loss.backward()
