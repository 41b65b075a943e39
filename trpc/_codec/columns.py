"""The values of one column of pandas', and its indexes, each as a list that starts with its form.

They are in one file since each holds the other: a categorical column has an index of categories.
"""

import datetime as dt
import importlib.util
import zoneinfo
from typing import Any

import numpy as np
import pandas as pd
from pandas._libs.sparse import IntIndex
from pandas.tseries.frequencies import to_offset

from . import costs
from .buffers import Buffer
from .libraries import not_installed
from .tags import Unbuildable, Unsendable, expect, type_name

_MASKED = {
    **dict.fromkeys("iu", pd.arrays.IntegerArray),
    "f": pd.arrays.FloatingArray,
    "b": pd.arrays.BooleanArray,
}
_PLAIN_KINDS = "biufcmMS"
_PLAIN_INDEXES = (pd.Index, pd.CategoricalIndex, pd.PeriodIndex, pd.IntervalIndex)
# The guard of an array that nothing writes to: an index's, or a copy of ours.
_CONSTANT = object()


def describe_values(values: Any, guard: object) -> list[Any]:
    """`values` has one dimension. For `guard`, see `Buffer`."""
    dtype, kind = values.dtype, type(values)
    if isinstance(dtype, np.dtype) or kind is pd.arrays.NumpyExtensionArray:
        array = np.asarray(values)
        if array.dtype.kind == "O":
            return ["objects", array.tolist()]
        if array.dtype.kind in _PLAIN_KINDS:
            return ["plain", Buffer(array, guard)]
    elif kind in _MASKED.values():
        filled = values.to_numpy(dtype.numpy_dtype, na_value=dtype.type(0))
        return ["masked", Buffer(filled, guard), Buffer(values.isna(), guard)]
    elif kind is pd.Categorical:
        categories = _describe_labels(values.categories)
        return ["categorical", Buffer(values.codes, guard), categories, bool(values.ordered)]
    elif kind is pd.arrays.DatetimeArray:
        instants = values.asi8.view(f"M8[{values.unit}]")
        return ["zoned", Buffer(instants, guard), describe_zone(values.tz)]
    elif kind is pd.arrays.PeriodArray:
        return ["periods", Buffer(values.asi8, guard), dtype.name]
    elif kind is pd.arrays.IntervalArray:
        sides = [describe_values(side.array, guard) for side in (values.left, values.right)]
        return ["intervals", *sides, values.closed]
    elif kind is pd.arrays.SparseArray:
        places = Buffer(values.sp_index.to_int_index().indices, _CONSTANT)
        stored = describe_values(values.sp_values, guard)
        return ["sparse", stored, places, len(values), values.fill_value, values.kind == "block"]
    elif type(dtype) is pd.StringDtype:
        return _describe_texts(values)
    elif kind is pd.arrays.ArrowExtensionArray:
        import pyarrow as pa

        return ["arrow", pa.table({"": values.__arrow_array__()})]
    raise Unsendable(f"pandas values of dtype {dtype}", "convert them with .astype()")


def _describe_texts(values: Any) -> list[Any]:
    missing = Buffer(np.asarray(values.isna()), _CONSTANT)
    uses_na = values.dtype.na_value is pd.NA
    if values.dtype.storage == "python":
        return ["texts", values.to_numpy(object, na_value="").tolist(), missing, uses_na]
    # Not as a table: pandas stores any text this way if it finds pyarrow, which a peer may lack.
    texts = values.__arrow_array__().cast("large_string").fill_null("").combine_chunks()
    _, all_offsets, all_bytes = texts.buffers()
    offsets = np.zeros(1, np.int64)
    if len(texts):
        offsets = np.frombuffer(all_offsets, np.int64, len(texts) + 1, 8 * texts.offset)
    utf8 = all_bytes[offsets[0] : offsets[-1]].to_pybytes() if offsets[-1] else b""
    return ["utf8", utf8, Buffer(offsets - offsets[0], _CONSTANT), missing, uses_na]


def build_values(description: Any) -> Any:
    """A numpy array or an array of pandas', of one dimension."""
    match expect(list, description):
        case ["plain", array]:
            return array_in(array, _PLAIN_KINDS)
        case ["objects", list(items)]:
            return np.fromiter(items, object, len(items))
        case ["masked", array, missing]:
            filled = array_in(array, "biuf")
            return _MASKED[filled.dtype.kind](filled, array_in(missing, "b"))
        case ["categorical", codes, labels, bool(is_ordered)]:
            categories = _build_labels(labels)
            if type(categories) is not pd.MultiIndex and categories.hasnans:
                raise ValueError("a category is null")
            # The constructor would check the categories again, in a table that a peer can flood.
            dtype = pd.CategoricalDtype._from_fastpath(categories, is_ordered)
            return pd.Categorical.from_codes(_codes(codes, categories), dtype=dtype)
        case ["zoned", instants, zone]:
            in_utc = pd.DatetimeIndex(array_in(instants, "M"), copy=False).tz_localize("UTC")
            return in_utc.tz_convert(build_zone(zone)).array
        case ["periods", ordinals, str(name)]:
            return pd.arrays.PeriodArray(array_in(ordinals, "i"), dtype=pd.PeriodDtype(name))
        case [
            "intervals",
            ["plain" | "zoned", *_] as left,
            ["plain" | "zoned", *_] as right,
            str(),
        ]:
            sides = build_values(left), build_values(right)
            return pd.arrays.IntervalArray.from_arrays(*sides, closed=description[-1])
        case ["sparse", ["plain" | "objects", _] as stored, places, int(length), fill, bool()]:
            return _sparse(build_values(stored), places, length, fill, description[-1])
        case ["texts", list(texts), missing, bool(uses_na)]:
            return _python_texts(texts, array_in(missing, "b"), uses_na)
        case ["utf8", bytes(utf8), offsets, missing, bool(uses_na)]:
            return _arrow_texts(utf8, array_in(offsets, "i"), array_in(missing, "b"), uses_na)
        case ["arrow", table]:
            import pyarrow as pa

            return pd.arrays.ArrowExtensionArray(expect(pa.Table, table).column(0))
    raise ValueError("a column has no form that is known here")


def array_in(buffer: Any, kinds: str) -> Any:
    array = expect(Buffer, buffer).array
    if array.ndim != 1 or array.dtype.kind not in kinds or not array.itemsize:
        raise ValueError(f"a column holds an array of dtype {array.dtype} and shape {array.shape}")
    return array


def _codes(codes: Any, labels: Any) -> Any:
    # pandas reads memory at these places unchecked, and a peer can still write to shared memory.
    codes = array_in(codes, "i").copy()
    if len(codes) and not -1 <= int(codes.min()) <= int(codes.max()) < len(labels):
        raise ValueError("a code has no label")
    return codes


def _sparse(stored: Any, places: Any, length: int, fill: Any, in_blocks: bool) -> Any:
    if not pd.api.types.is_scalar(fill) or length < 0:
        raise ValueError("a sparse column has no length, or no scalar to fill it with")
    index = IntIndex(length, array_in(places, "i").copy())
    if index.npoints != len(stored):
        raise ValueError("a sparse column's values and their places differ in number")
    index = index.to_block_index() if in_blocks else index
    dtype = pd.SparseDtype(stored.dtype, fill)
    # No public way to do this is in both pandas 2 and pandas 3.1.
    return pd.arrays.SparseArray._simple_new(stored, index, dtype)


def _text_dtype(storage: str, uses_na: bool) -> Any:
    return pd.StringDtype(storage) if uses_na else pd.StringDtype(storage, na_value=np.nan)


def _python_texts(texts: list[Any], missing: Any, uses_na: bool) -> Any:
    if not {*map(type, texts)} <= {str}:
        raise ValueError("a column of texts holds something else")
    items = np.fromiter(texts, object, len(texts))
    items[missing] = None
    return pd.array(items, _text_dtype("python", uses_na))


def _arrow_texts(utf8: bytes, offsets: Any, missing: Any, uses_na: bool) -> Any:
    offsets = offsets.astype(np.int64)  # a copy, as in `_codes`
    is_in_order = offsets[0] == 0 and (offsets[:-1] <= offsets[1:]).all()
    if not is_in_order or offsets[-1] != len(utf8) or len(offsets) != len(missing) + 1:
        raise ValueError("a column's texts and their offsets disagree")
    if importlib.util.find_spec("pyarrow") is None:
        if uses_na:  # as opposed to the dtype `str`, which stands for whichever storage there is
            raise not_installed("pyarrow")
        spans = map(slice, offsets[:-1].tolist(), offsets[1:].tolist())
        return _python_texts([utf8[span].decode() for span in spans], missing, uses_na)
    import pyarrow as pa

    present = pa.py_buffer(np.packbits(~missing, bitorder="little")) if missing.any() else None
    buffers = [present, pa.py_buffer(offsets), pa.py_buffer(utf8)]
    texts = pa.Array.from_buffers(pa.large_string(), len(missing), buffers)
    texts.validate(full=True)
    return _text_dtype("pyarrow", uses_na).__from_arrow__(texts)


def describe_zone(zone: Any) -> Any:
    if zone is None or type(zone) in (dt.timezone, zoneinfo.ZoneInfo):
        return zone
    if type(zone).__module__.startswith("pytz") and zone.zone:  # what pandas 2 makes of a name
        return str(zone.zone)
    problem = f"times in a zone of type {type_name(type(zone))}"
    raise Unsendable(problem, "use .tz_convert() with a ZoneInfo or a datetime.timezone")


def build_zone(zone: Any) -> Any:
    if type(zone) is str:
        return importlib.import_module("pytz").timezone(zone)
    return zone if type(zone) is dt.timezone else expect(zoneinfo.ZoneInfo, zone)


def describe_index(index: Any) -> list[Any]:
    kind = type(index)
    if kind is pd.RangeIndex:
        return ["range", index.name, int(index.start), int(index.stop), int(index.step)]
    if kind is pd.MultiIndex:
        levels = [_describe_labels(level) for level in index.levels]
        codes = [Buffer(np.asarray(each), _CONSTANT) for each in index.codes]
        return ["multi", [*index.names], levels, codes, index.sortorder]
    if kind in (pd.DatetimeIndex, pd.TimedeltaIndex):
        return ["times", index.name, describe_values(index.array, _CONSTANT), _name_of(index.freq)]
    if kind in _PLAIN_INDEXES:
        return ["labels", index.name, describe_values(index.array, _CONSTANT)]
    raise Unsendable(f"an index of type {type_name(kind)}", "convert it with pandas.Index()")


def _name_of(freq: Any) -> str | None:
    if freq is None:
        return None
    try:
        is_enough = to_offset(freq.freqstr) == freq
    except ValueError:
        is_enough = False
    if not is_enough:
        problem = f"an index whose freq, {freq!r}, is more than a name can say"
        raise Unsendable(problem, "set the index's freq to None")
    return str(freq.freqstr)


def build_index(description: Any) -> Any:
    match expect(list, description):
        case ["range", name, int(start), int(stop), int(step)]:
            if max(map(abs, (start, stop, step))) > 2**63 or range(start, stop, step)[2**62 :]:
                raise ValueError("a RangeIndex has a bound or a length of more than 64 bits")
            return pd.RangeIndex(start, stop, step, name=name)
        case ["multi", list(names), list(labels), list(codes), None | int() as sortorder]:
            levels = [_build_labels(level) for level in labels]
            codes = [_codes(*pair) for pair in zip(codes, levels, strict=True)]
            if len({*map(len, codes)}) != 1:
                raise ValueError("the levels of a MultiIndex differ in length")
            return pd.MultiIndex(levels, codes, sortorder, names, verify_integrity=False)
        case ["times", name, ["plain" | "zoned", *_] as times, None | str() as freq]:
            values = build_values(times)
            kind = {"M": pd.DatetimeIndex, "m": pd.TimedeltaIndex}[values.dtype.kind]
            return kind(values, freq=freq, name=name, copy=False)
        case ["labels", name, labels]:
            values = build_values(labels)
            return pd.Index(values, values.dtype, copy=False, name=name, tupleize_cols=False)
    raise ValueError("an index has no form that is known here")


def _describe_labels(index: Any) -> list[Any]:
    """Categories, or a level. The receiver goes through them, so each is sent."""
    if type(index) is pd.RangeIndex:
        return ["labels", index.name, ["plain", Buffer(index.to_numpy(), _CONSTANT)]]
    return describe_index(index)


def _build_labels(description: Any) -> Any:
    if type(index := build_index(description)) is pd.RangeIndex:
        raise ValueError("categories or a level are a range")
    check_distinct(index)
    return index


def check_distinct(index: Any) -> None:
    """`index.is_unique` uses a hash that is no secret, so a peer could make it take very long."""
    if type(index) is pd.RangeIndex:
        return
    if _is_compressed(index.dtype):
        raise Unbuildable(f"distinct labels cannot have the dtype {index.dtype}; use .astype()")
    if isinstance(index.dtype, np.dtype) and index.dtype.kind != "O":
        in_order = np.sort(index.to_numpy())
        is_distinct = not (in_order[1:] == in_order[:-1]).any()
    else:
        costs.check_hashes(labels := index.tolist())
        is_distinct = len({*labels}) == len(labels)
    if not is_distinct:
        raise ValueError("a label is repeated")


def _is_compressed(dtype: Any) -> bool:
    """Whether a list of its values can be far larger than they are."""
    if type(dtype) is pd.ArrowDtype:
        arrow = getattr(dtype.pyarrow_dtype, "storage_type", dtype.pyarrow_dtype)
        is_empty = str(arrow) in ("null", "struct<>", "fixed_size_binary[0]")
        return is_empty or arrow.num_fields > 0 or hasattr(arrow, "index_type")
    return type(dtype) is pd.SparseDtype
