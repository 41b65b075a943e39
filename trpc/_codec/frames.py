"""pandas' frames, series, indexes, arrays and scalars. Imported only once one is met.

A frame travels block by block, as pandas stores it, so that neither side has to copy its numbers.
"""

from typing import Any

import numpy as np
import pandas as pd

from . import columns, tags
from .buffers import Buffer
from .tags import expect

_IS_PANDAS_2 = pd.__version__.startswith("2.")


def is_array(value: Any) -> bool:
    return False


def take_apart_other(value: Any) -> tuple[int, list[Any]] | None:
    kind = type(value)
    if kind is pd.DataFrame:
        blocks = [_describe_block(block) for block in value._mgr.blocks]
        axes = map(columns.describe_index, value.axes)
        return tags.FRAME, [*axes, blocks, value.attrs, value.flags.allows_duplicate_labels]
    if kind is pd.Series:
        (block,) = value._mgr.blocks
        values = columns.describe_values(block.values, _guard(block))
        extras = value.name, value.attrs, value.flags.allows_duplicate_labels
        return tags.SERIES, [columns.describe_index(value.index), values, *extras]
    if isinstance(value, pd.Index):
        return tags.INDEX, [columns.describe_index(value)]
    if isinstance(value, pd.api.extensions.ExtensionArray) and value.ndim == 1:
        return tags.PANDAS_ARRAY, [columns.describe_values(value, None)]
    scalar = _describe_scalar(value)
    return None if scalar is None else (tags.PANDAS_SCALAR, scalar)


def _guard(block: Any) -> object:
    """Make pandas copy a block before it writes to it, for as long as the result lives."""
    if _IS_PANDAS_2:  # it writes in place
        return None
    # A shallow copy would do the same, but its reference to the memory would hide from
    # `is_private` that a handler has let go of its result.
    block.refs.add_index_reference(guard := pd.RangeIndex(0))
    return guard


def _describe_block(block: Any) -> list[Any]:
    """Its columns' places, their values in one line, and whether those go row by row."""
    values = block.values
    if isinstance(values.dtype, np.dtype):
        array = np.asarray(values)
        by_rows = not array.flags.c_contiguous and array.flags.f_contiguous
        values = array.ravel("F" if by_rows else "C")
    else:
        by_rows, values = False, values[0] if values.ndim == 2 else values
    places = Buffer(block.mgr_locs.as_array)
    return [places, columns.describe_values(values, _guard(block)), by_rows]


def rebuild_frame(rows: Any, labels: Any, blocks: Any, attrs: Any, allows_duplicates: Any) -> Any:
    index, header = columns.build_index(rows), columns.build_index(labels)
    built = [_build_block(len(index), *expect(list, block)) for block in expect(list, blocks)]
    places = np.sort(np.concatenate([np.empty(0, np.intp), *(places for _, places in built)]))
    if len(places) != len(header) or (places != np.arange(len(places))).any():
        raise ValueError("a frame's blocks do not hold each column once")
    return _finish(_assemble(built, index, header), attrs, allows_duplicates)


def _build_block(length: int, places: Any, description: Any, by_rows: Any) -> tuple[Any, Any]:
    places = columns.array_in(places, "i").astype(np.intp)
    values = columns.build_values(description)
    if not len(places) or len(values) != len(places) * length:
        raise ValueError("a frame's block and its index differ in length")
    if type(values) is np.ndarray:
        order: Any = "F" if expect(bool, by_rows) else "C"
        return values.reshape((len(places), length), order=order), places
    if len(places) != 1:
        raise ValueError("several columns share one array of pandas'")
    return values, places


def _assemble(blocks: list[tuple[Any, Any]], index: Any, header: Any) -> Any:
    if _IS_PANDAS_2:
        from pandas.core.internals import BlockManager, make_block

        made = [make_block(values, places, ndim=2) for values, places in blocks]
        manager = BlockManager(made, [header, index])
        return pd.DataFrame._from_mgr(manager, manager.axes)
    from pandas.api.internals import create_dataframe_from_blocks

    return create_dataframe_from_blocks(blocks, index, header)


def rebuild_series(
    rows: Any, description: Any, name: Any, attrs: Any, allows_duplicates: Any
) -> Any:
    index, values = columns.build_index(rows), columns.build_values(description)
    if len(values) != len(index):
        raise ValueError("a series and its index differ in length")
    # Without the dtype, pandas would turn objects into texts or times.
    series = pd.Series(values, index, values.dtype, name, copy=False)
    return _finish(series, attrs, allows_duplicates)


def _finish(value: Any, attrs: Any, allows_duplicates: Any) -> Any:
    value.attrs = expect(dict, attrs)
    if not expect(bool, allows_duplicates):
        for axis in value.axes:
            columns.check_distinct(axis)
        value.flags._allows_duplicate_labels = False  # its setter would ask `is_unique`
    return value


def rebuild_index(description: Any) -> Any:
    return columns.build_index(description)


def rebuild_array(description: Any) -> Any:
    values = columns.build_values(description)
    if type(values) is not np.ndarray:
        return values
    return pd.array(values) if values.dtype.kind in "mM" else pd.arrays.NumpyExtensionArray(values)


def _describe_scalar(value: Any) -> list[Any] | None:
    kind = type(value)
    if value is pd.NA or value is pd.NaT:
        return ["NA" if value is pd.NA else "NaT"]
    if kind is pd.Timestamp:
        return ["Timestamp", value.asm8, columns.describe_zone(value.tz), value.fold]
    if kind is pd.Timedelta:
        return ["Timedelta", value.asm8]
    if kind is pd.Period:
        return ["Period", value.ordinal, value.freqstr]
    if kind is pd.Interval:
        return ["Interval", value.left, value.right, value.closed]
    return None


def rebuild_scalar(*parts: Any) -> Any:
    match parts:
        case ["NA"]:
            return pd.NA
        case ["NaT"]:
            return pd.NaT
        case ["Timestamp", np.datetime64() as instant, None, int(fold)]:
            return pd.Timestamp(instant).replace(fold=fold) if fold else pd.Timestamp(instant)
        case ["Timestamp", np.datetime64() as instant, zone, _]:
            return pd.Timestamp(instant).tz_localize("UTC").tz_convert(columns.build_zone(zone))
        case ["Timedelta", np.timedelta64() as span]:
            return pd.Timedelta(span)
        case ["Period", int(ordinal), str(freq)]:
            return pd.Period(ordinal=ordinal, freq=freq)
        case ["Interval", left, right, str(closed)]:
            return pd.Interval(left, right, closed)
    raise ValueError("a scalar has no form that is known here")
