"""What the worker's tests do with a client, again and again."""

from contextlib import aclosing, asynccontextmanager
from functools import partial

import trpc
from gpu_worker import GenerationRequest, RpcWorker, SamplingParams

from .scripted_engine import ScriptedEngine


@asynccontextmanager
async def connected(model, **options):
    """A client of a worker that runs in this process, behind a real socket."""
    async with RpcWorker(model, **options) as worker:
        async with trpc.serve(worker, "tcp://127.0.0.1:0") as server:
            async with trpc.connect(server.address) as llm:
                await llm.setup_engine()
                yield llm, server.address


scripted = partial(connected, ScriptedEngine)


def request(id, max_tokens=3, prompt=b"x"):
    return GenerationRequest(id, list(prompt), SamplingParams(max_tokens=max_tokens))


async def deltas_of(llm, prompt, **options):
    return [delta async for delta in llm.generate(prompt, **options)]


async def tokens_of(llm, prompt, **options):
    return [token for delta in await deltas_of(llm, prompt, **options) for token in delta.token_ids]


async def stats_when(llm, condition):
    async with aclosing(aiter(llm.fetch_stats_loop_async())) as stats:
        async for records in stats:
            if condition(records[-1]):
                return records[-1]
    raise AssertionError("the stats ended first")


async def until_live(llm, count):
    return await stats_when(llm, lambda s: s["numActiveRequests"] + s["numQueuedRequests"] == count)
