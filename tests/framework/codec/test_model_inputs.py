"""What transformers' tokenizers and processors return."""

import json

import numpy as np
import pytest

import trpc
from trpc._codec import tags
from trpc._codec.copying import copy_result

from .trips import encode, exactly, refusal_of, trip

transformers = pytest.importorskip("transformers")
tokenizers = pytest.importorskip("tokenizers")
pytestmark = pytest.mark.worker


@pytest.fixture
def tokenizer():
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "a": 1, "b": 2}, "?"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="?")


@pytest.mark.parametrize("move", [trip, copy_result])
@pytest.mark.parametrize("tensors", [None, "np", "pt"])
@pytest.mark.parametrize("side", ["left", "right"])
def test_a_fast_tokenizers_batch_keeps_its_encodings(tokenizer, move, tensors, side):
    options = {"padding": True, "padding_side": side, "truncation": True, "max_length": 4}
    batch = tokenizer(["a b a b a", "b"], ["b", "a"], return_tensors=tensors, **options)
    arrived = move(batch)
    assert arrived is not batch
    assert (type(arrived), exactly(arrived.data)) == (type(batch), exactly(batch.data))
    for question in ("word_ids", "tokens", "sequence_ids"):
        assert getattr(arrived, question)(1) == getattr(batch, question)(1)
    assert (arrived.n_sequences, arrived.token_to_chars(0, 1)) == (2, (2, 3))


def test_a_batch_without_encodings_arrives_without():
    arrived = trip(transformers.BatchEncoding({"input_ids": [[1]]}))
    assert (arrived.input_ids, arrived.is_fast) == ([[1]], False)


@pytest.mark.parametrize("module", ["feature_extraction_utils", "image_processing_base"])
@pytest.mark.parametrize("move", [trip, copy_result])
def test_a_processors_batch_arrives_with_its_own_memory(module, move):
    kind = pytest.importorskip(f"transformers.{module}").BatchFeature
    batch = kind({"pixel_values": np.zeros(3)}, skip_tensor_conversion=["names"])
    arrived = move(batch)
    batch["pixel_values"] += 1
    assert (type(arrived), arrived.pixel_values.sum()) == (kind, 0)
    assert arrived.skip_tensor_conversion == ["names"]


def test_a_subclass_is_refused_with_what_to_do():
    with pytest.raises(trpc.RPCEncodeError, match=r"dict\(\)"):
        encode(type("Mine", (transformers.BatchFeature,), {})())


@pytest.mark.parametrize(
    "lie", [{"words": []}, {"sequence_ranges": {0: {"start": 0, "end": 2**50}}}]
)
def test_an_encoding_whose_lengths_disagree_is_refused(tokenizer, lie):
    state = json.loads(tokenizer("a b").encodings[0].__getstate__()) | lie
    assert "an encoding's" in refusal_of(tags.TOKEN_ENCODING, json.dumps(state).encode())
