import os
import signal
import socket
import sys
import time

import anyio
import pytest

import gpu_worker
import trpc

from .clients import deltas_of, tokens_of
from .processes import ends_within, run, serving
from .scoring import assert_scored_as, load_model, perturbed
from .scripted_engine import RankedEngine
from .tiny_models import reference_tokens

pytestmark = pytest.mark.worker

RANKED = ["--engine", "tests.worker.scripted_engine:RankedEngine"]
FOR_EVER = {"max_tokens": 10**9}


def kill_and_expect(address, rank, message):
    """Kill one rank under a running stream. Returns the pids of all."""
    with trpc.RPCClient(address) as llm:
        pids = llm.info().remote()["pids"]
        with pytest.raises(trpc.RPCConnectionLost, match=message):
            for delta in llm.generate("x", **FOR_EVER).remote_streaming():
                if delta.token_ids == [0]:
                    os.kill(pids[rank], signal.SIGKILL)
                    killed = time.monotonic()
        assert time.monotonic() - killed < 2
    return pids


def torchrun():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    return [
        *(sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"),
        *("--master-addr", "127.0.0.1", "--master-port", str(port), "-m", "gpu_worker"),
    ]


async def test_two_ranks_give_the_tokens_of_transformers_before_and_after_an_update(tiny_llama):
    async with gpu_worker.launch(tiny_llama, ranks=2, device="cpu", kv_blocks=32) as llm:
        assert (await llm.info())["ranks"] == 2
        prompt = await llm.tokenize("The steam engine turns heat into motion.")
        tokens = await tokens_of(llm, prompt, max_tokens=16, temperature=0, ignore_eos=True)
        trained = load_model(tiny_llama)
        await llm.update_weights(perturbed(trained, 0))
        options = {"max_tokens": 4, "temperature": 0, "logprobs": 2, "prompt_logprobs": 2}
        assert_scored_as(trained, prompt, await deltas_of(llm, prompt, **options), top=2)
    assert tokens == reference_tokens(tiny_llama, prompt, 16, ignore_eos=True)


def test_a_killed_rank_is_named_though_it_breaks_the_others_and_all_exit():
    with serving(*RANKED, "--ranks", 3) as process:
        pids = kill_and_expect(process.address, 2, "rank 2 of 3 died.*SIGKILL")
        assert process.wait() == 1
        assert all(ends_within(pid, 2) for pid in pids)


async def test_the_death_of_rank_0_ends_the_others():
    async with gpu_worker.launch(RankedEngine, ranks=2) as llm:
        pids = (await llm.info())["pids"]
        with pytest.raises(trpc.RPCConnectionLost, match=r"rank 0.*SIGKILL"), anyio.fail_after(2):
            async for delta in llm.generate("x", **FOR_EVER):
                if delta.token_ids == [0]:
                    os.kill(pids[0], signal.SIGKILL)
        assert ends_within(pids[1], 2)


async def test_an_error_on_another_rank_reaches_the_caller():
    async with gpu_worker.launch(RankedEngine, ranks=2) as llm:
        pids = (await llm.info())["pids"]
        with pytest.raises(trpc.RPCConnectionLost, match="rank 1 of 2 failed: out of memory"):
            await deltas_of(llm, "oom")
    assert all(ends_within(pid, 2) for pid in pids)


def test_under_torchrun_a_killed_rank_is_named_and_all_exit():
    with serving(*RANKED, command=torchrun()) as process:
        pids = kill_and_expect(process.address, 1, "rank 1 of 2 died")
        assert process.wait() != 0
        assert all(ends_within(pid, 0) for pid in pids)


def test_a_number_of_ranks_that_torchrun_did_not_start_is_refused():
    environment = {**os.environ, "RANK": "0", "WORLD_SIZE": "2"}
    done = run("serve", *RANKED, "--ranks", 3, "--bind", "tcp://127.0.0.1:0", env=environment)
    assert done.returncode == 1
    assert "torchrun started 2 ranks, not 3" in done.stderr
