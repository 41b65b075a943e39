"""Copies from and to a GPU, which a thread waits for so that no event loop has to.

A copy from a GPU is queued when its value is encoded, and only the wait happens here. A payload
whose tensors go to a GPU is decoded here as a whole, and keeps the outcome for its `decode`.
"""

from collections import deque
from collections.abc import Sequence
from functools import partial
from typing import Any

from .._codec import Decoder, Parcel, Received
from .._runtime import Condition, Runtime, portable_context, run_in_thread


async def wait_for_device(runtime: Runtime, parcel: Parcel) -> None:
    await run_in_thread(runtime, "copy from a GPU", parcel.wait_for_device)


async def to_device(
    runtime: Runtime,
    decoder: Decoder,
    payload: object,
    streams: Sequence[Any] = (),
    *,
    in_arguments: bool = False,
) -> None:
    if isinstance(payload, Received) and decoder.needs_device(payload):
        decode = partial(decoder.decode_ahead, payload, streams, in_arguments=in_arguments)
        await run_in_thread(runtime, "copy to a GPU", partial(portable_context().run, decode))


class DeviceQueue:
    """Handlers start in the order of their calls, so a call waits for the copies before it."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._turns: deque[object] = deque()  # one for each call, which max_in_flight bounds
        self._changed = Condition()

    async def to_device(self, decoder: Decoder, payload: object, streams: Sequence[Any]) -> None:
        self._turns.append(turn := object())
        try:
            if self._turns[0] is not turn:
                await self._changed.wait_for(lambda: self._turns[0] is turn, self._runtime)
            await to_device(self._runtime, decoder, payload, streams, in_arguments=True)
        finally:
            self._turns.remove(turn)
            self._changed.notify()
