"""What a class needs to be an engine, and how one that lacks it is refused."""

import pytest

import gpu_worker
from gpu_worker import RpcWorker

from .clients import connected, stats_when, tokens_of
from .small_engines import Bare


def engine_with(base=object, **members):
    return type("Mine", (base,), members)


async def coroutine(self): ...


def method(self, *args): ...


@pytest.mark.parametrize(
    ("engine", "message"),
    [
        (engine_with(add_request=method), r"no step\(\) method"),
        (engine_with(has_work=method, info=dict), r"no step\(\) method"),
        (engine_with(step=method), r"no engine: give it add_request\(\)"),
        (engine_with(Bare, step=coroutine), "Mine.step .* not `async def`"),
        (engine_with(Bare, stats={}), "Mine.stats must be a method"),
        (engine_with(Bare, abort_request=lambda self: 0), r"calls Mine.abort_request\(id\)"),
        (engine_with(Bare, supported_features="seed"), "must be a set of names"),
        (engine_with(Bare, supported_features={"update_weights"}), r"no update_weights\(\)"),
        (engine_with(Bare, supported_features={"chat_options"}), r"no tokenize\(\)"),
        (engine_with(gpu_worker.GeneratorEngine), r"no run\(\)"),
        (engine_with(gpu_worker.GeneratorEngine, run=method), "must set self.tokenizer"),
    ],
)
async def test_an_engine_that_cannot_work_is_refused_at_load_by_what_it_lacks(engine, message):
    with pytest.raises(TypeError, match=message):
        async with RpcWorker(engine) as worker:
            await worker.setup_engine()


async def test_with_no_optional_method_nothing_hangs_or_dies(backend):
    async with connected(Bare) as (llm, address):
        assert await tokens_of(llm, [2]) == [2, 1, 0]
        async with llm.generate([10**9]).remote_streaming() as endless:
            await anext(endless)
            await stats_when(llm, lambda stats: stats["numActiveRequests"] == 1)
        idle = await stats_when(llm, lambda stats: not stats["numActiveRequests"])
        assert idle["numCompletedRequests"] == 1
        async with gpu_worker.route([address]) as router:
            assert await tokens_of(router, [1]) == [1, 0]
        await llm.health()


def test_an_unknown_engine_is_refused_with_the_choices():
    with pytest.raises(ValueError, match="'tgi': use one of torch, vllm, transformers"):
        RpcWorker("a/model", engine="tgi")
