"""What transformers' tokenizers and processors return. Imported only once one is met."""

import importlib
import json
from typing import Any

from . import tags
from .tags import expect

# By name, so that meeting another class of transformers' imports neither of these.
_MODULES = {
    "BatchEncoding": "transformers.tokenization_utils_base",
    "BatchFeature": "transformers.feature_extraction_utils",
    # What an image processor returns: a subclass of the above, with the same name.
    "ImageBatchFeature": "transformers.image_processing_base",
}
_NAMES = {(module, name.removeprefix("Image")): name for name, module in _MODULES.items()}
_PER_TOKEN = ("type_ids", "tokens", "words", "offsets", "special_tokens_mask", "attention_mask")
_MOST_SEQUENCES = 64


def is_array(value: Any) -> bool:
    return False


def take_apart_other(value: Any) -> tuple[int, list[Any]] | None:
    origin = type(value).__module__, type(value).__name__
    if origin == ("tokenizers", "Encoding"):
        return tags.TOKEN_ENCODING, [value.__getstate__()]  # JSON
    if (name := _NAMES.get(origin)) is None:
        return None
    # Not by attribute: one that has been copied lacks some, and would look among its items.
    state = vars(value)
    if name == "BatchEncoding":
        extras = [state.get("_encodings"), state.get("_n_sequences")]
    else:
        extras = [state.get("skip_tensor_conversion")]
    return tags.MODEL_INPUTS, [name, dict(value.data), *extras]


def rebuild(name: Any, data: Any, *extras: Any) -> Any:
    module = importlib.import_module(_MODULES[expect(str, name)])
    kind = getattr(module, name.removeprefix("Image"))
    if name != "BatchEncoding":
        (skipped,) = extras
        return kind(expect(dict, data), skip_tensor_conversion=skipped)
    encodings, sequences = extras
    if encodings is not None:
        from tokenizers import Encoding

        encodings = [expect(Encoding, each) for each in expect(list, encodings)]
    sequences = None if sequences is None else expect(int, sequences)
    return kind(expect(dict, data), encodings, n_sequences=sequences)


def rebuild_encoding(state: Any) -> Any:
    from tokenizers import Encoding

    # tokenizers trusts these lengths: a wrong one makes a later call panic, or abort the process.
    pending = [json.loads(expect(bytes, state))]
    while pending:
        fields = pending.pop()
        length, spans = len(fields["ids"]), fields["sequence_ranges"].values()
        if any(len(fields[name]) != length for name in _PER_TOKEN):
            raise ValueError("an encoding's lists differ in length")
        if len(spans) > _MOST_SEQUENCES or not all(s["start"] <= s["end"] <= length for s in spans):
            raise ValueError("an encoding's sequences do not lie within it")
        pending += fields["overflowing"]
    encoding: Any = Encoding()
    encoding.__setstate__(state)
    return encoding
