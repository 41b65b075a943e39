"""No event loop waits for a GPU. Here the GPU is played by copies that end when they are told to.

transport/test_tensor_device.py has the tests for a real one.
"""

import threading

import anyio
import numpy as np
import pytest
import sniffio

import trpc

from ..faults.watching import PATIENCE, error_of
from ..probe import client_of, collect, upload

torch = pytest.importorskip("torch", reason="needs the extra `worker`")
pytestmark = pytest.mark.worker


class Gpu:
    """Float64 tensors count as being on it."""

    def __init__(self):
        self.is_awaited, self.has_finished = threading.Event(), threading.Event()
        self.error = None
        self.waits_on_a_loop = 0

    def wait(self):
        try:
            sniffio.current_async_library()
            self.waits_on_a_loop += 1
        except sniffio.AsyncLibraryNotFoundError:
            self.is_awaited.set()
            assert self.has_finished.wait(PATIENCE)
        if self.error is not None:
            raise self.error

    async def finish_once_awaited(self, meanwhile=anyio.lowlevel.checkpoint):
        assert await anyio.to_thread.run_sync(self.is_awaited.wait, PATIENCE)
        await meanwhile()
        self.has_finished.set()


@pytest.fixture
def gpu(monkeypatch):
    from trpc._codec import tensors

    gpu, borrow, bytes_on = Gpu(), tensors._borrow, tensors._bytes_on

    def start_download(tensor, check_size):
        if tensor.dtype is not torch.float64:
            return borrow(tensor, check_size)
        source, pinned = tensor.clone(), torch.zeros_like(tensor)
        return tensors.BorrowedTensor(pinned, lambda: (gpu.wait(), pinned.copy_(source)))

    def copy_if_small(tensor, copy=tensors._copy_if_small):
        return None if tensor.dtype is torch.float64 else copy(tensor)

    monkeypatch.setattr(tensors, "_copy_if_small", copy_if_small)
    monkeypatch.setattr(tensors, "_borrow", start_download)
    monkeypatch.setattr(tensors, "_bytes_on", lambda _, data: gpu.wait() or bytes_on(None, data))
    yield gpu
    gpu.has_finished.set()
    assert gpu.waits_on_a_loop == 0


class Service:
    def __init__(self, dtype):
        self.dtype = dtype
        self.order = []
        self.kept = np.ones(10_000)

    async def total(self, value):
        self.order.append("total")
        return float(value.sum())

    async def total_as_stream(self, value):
        yield float(value.sum())

    async def total_of_stream(self, values):
        return sum([float(value.sum()) async for value in values])

    async def note(self):
        self.order.append("note")

    async def make(self):
        return torch.ones(3, dtype=self.dtype)

    async def make_beside_kept(self):
        return await self.make(), self.kept

    async def items(self):
        yield await self.make()

    def items_in_thread(self):
        yield torch.ones(3, dtype=self.dtype)


async def passing_on(request, proceed):
    return await proceed()


async def first_total(stream):
    return float(torch.as_tensor((await collect(stream))[0]).sum())


async def result_total(call):
    return float((await call).sum())


TO_THE_SERVER = {
    "argument": lambda client, ones: client.total(ones).remote_async(block=False),
    "stream's argument": lambda c, ones: first_total(c.total_as_stream(ones).remote_streaming()),
    "upload": lambda client, ones: client.total_of_stream(upload([ones])),
}
TO_THE_CLIENT = {
    "result": lambda client, _: result_total(client.make()),
    "item": lambda client, _: first_total(client.items()),
    "thread's item": lambda client, _: first_total(client.items_in_thread()),
}
WAYS = TO_THE_SERVER | TO_THE_CLIENT
each_way = pytest.mark.parametrize("way", WAYS)
with_and_without_middleware = pytest.mark.parametrize("middleware", [[], [passing_on]], ids=len)


@each_way
@with_and_without_middleware
@pytest.mark.parametrize("copy", ["from the GPU", "to the GPU"])
async def test_the_loop_goes_on_during_a_copy(backend, gpu, way, copy, middleware):
    dtype, device = (torch.float64, None) if copy == "from the GPU" else (torch.float32, "cuda:0")
    on_server, on_client = {"middleware": middleware}, {"middleware": middleware}
    (on_server if way in TO_THE_SERVER else on_client)["tensor_device"] = device
    async with client_of(Service(dtype), server=on_server, **on_client) as client:
        await client.note()
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(gpu.finish_once_awaited)
            assert await WAYS[way](client, torch.ones(3, dtype=dtype)) == 3


@each_way
async def test_a_copy_that_fails_is_an_encode_error_and_fails_its_call_alone(gpu, way):
    gpu.error = RuntimeError("CUDA error: an illegal memory access")
    gpu.has_finished.set()
    async with client_of(Service(torch.float64)) as client:
        await client.note()
        error = await error_of(WAYS[way](client, torch.ones(3).double()), trpc.RPCError)
        # An item that cannot be sent is a failure of its stream.
        assert type(error.cause if "item" in way else error) is trpc.RPCEncodeError
        assert "illegal memory access" in str(error)
        assert await client.total(torch.ones(2)) == 2


@pytest.mark.parametrize("copy", ["from the GPU", "to the GPU"])
async def test_handlers_still_start_in_the_order_of_their_calls(backend, gpu, copy):
    dtype, device = (torch.float64, None) if copy == "from the GPU" else (torch.float32, "cuda:0")
    async with client_of(service := Service(dtype), server={"tensor_device": device}) as client:
        async with anyio.create_task_group() as tasks:

            async def call_again():
                tasks.start_soon(client.note().remote_async)
                await anyio.wait_all_tasks_blocked()

            tasks.start_soon(client.total(torch.ones(3, dtype=dtype)).remote_async)
            await gpu.finish_once_awaited(call_again)
    assert service.order == ["total", "note"]


async def test_what_changes_during_a_copy_does_not_arrive(gpu):
    async def change():
        service.kept[:] = 2

    async with client_of(service := Service(torch.float64)) as client:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(gpu.finish_once_awaited, change)
            tensor, kept = await client.make_beside_kept()
    assert (tensor.sum(), kept.max()) == (3, 1)


async def test_cuda_means_the_gpu_of_the_thread_that_opened_the_block(monkeypatch):
    from trpc._codec import tensors

    devices, bytes_on, main = [], tensors._bytes_on, threading.get_ident()
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 3 * (threading.get_ident() == main))
    monkeypatch.setattr(
        tensors, "_bytes_on", lambda on, data: devices.append(on) or bytes_on(None, data)
    )
    options = {"tensor_device": torch.device("cuda")}
    async with client_of({"echo": lambda x: x}, server=options, tensor_device="cuda") as client:
        await client.echo(torch.ones(1))
    assert devices == ["cuda:3", "cuda:3"]
