"""pyarrow's tables and record batches, as Arrow's IPC streams. Imported only once one is met."""

import io
from typing import Any

import pyarrow as pa

from . import tags
from .arrow_costs import Refusal, check_stream
from .tags import Unbuildable, Unsendable, expect

# Explicit, since environment variables can change the defaults.
_OPTIONS = pa.ipc.IpcWriteOptions(
    metadata_version=pa.ipc.MetadataVersion.V5, use_legacy_format=False, use_threads=False
)


def is_array(value: Any) -> bool:
    return False


def take_apart_other(value: Any) -> tuple[int, list[Any]] | None:
    if type(value) not in (pa.Table, pa.RecordBatch):
        return None
    try:
        with pa.ipc.new_stream(sink := io.BytesIO(), value.schema, options=_OPTIONS) as writer:
            writer.write(value)
        check_stream(stream := sink.getvalue())
    except Refusal as refusal:
        raise Unsendable(*refusal.args) from None
    except pa.ArrowException as error:
        problem = f"a table that Arrow cannot write ({error})"
        raise Unsendable(problem, "cast its columns to plainer types") from error
    return tags.ARROW, [stream, type(value) is pa.Table]


def rebuild(stream: Any, is_table: Any) -> Any:
    """`stream` is bytes, and so a copy that the peer cannot change once it has been checked."""
    try:
        check_stream(expect(bytes, stream))
    except Refusal as refusal:
        raise Unbuildable("it is {}; {}".format(*refusal.args)) from None
    reader = pa.ipc.open_stream(stream, options=pa.ipc.IpcReadOptions(use_threads=False))
    if expect(bool, is_table):
        value = reader.read_all()
    else:
        (value,) = reader
    value.validate(full=True)
    return value
