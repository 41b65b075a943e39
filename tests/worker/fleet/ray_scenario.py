"""A two-node Ray cluster that loses a node under load. test_ray.py runs it in namespaces."""

import json
import os
import sys

import anyio
import ray
from ray.cluster_utils import Cluster

import gpu_worker.ray
import trpc
from gpu_worker.engines._gpu_share import gpu_share

from ..processes import ends_within
from .toy_engine import ToyEngine, answer
from .workers import rest, take, tokens_in, until

KEY = b"the key of the fleet"
# Ray's own default takes some 20 s to call a node dead.
QUICK_TO_NOTICE = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 200}
NODE = {
    "num_cpus": 2,
    "num_gpus": 2,  # Ray only counts them.
    "object_store_memory": 80 << 20,
    "include_dashboard": False,
    "include_log_monitor": False,
    "node_ip_address": "127.0.0.1",
}


class PlacedEngine(ToyEngine):
    @trpc.endpoint
    def place(self):
        return ray.get_runtime_context().get_node_id(), os.environ["CUDA_VISIBLE_DEVICES"]

    @trpc.endpoint
    def share(self):
        return gpu_share()


def broken_engine():
    raise FileNotFoundError("no such model")


async def ask(address, method):
    async with trpc.connect(address, key=KEY) as worker:
        return await worker[method]()


async def addresses(router):
    return [worker["address"] for worker in await router.fetch_workers()]


async def error_of(launched):
    try:
        async with launched:
            return None
    except Exception as error:
        return str(error)


async def lose_a_node(cluster, second):
    seen = {}
    async with gpu_worker.ray.launch(PlacedEngine, workers=2, key=KEY, hold_after=5) as router:
        first_addresses = await addresses(router)
        places = {address: await ask(address, "place") for address in first_addresses}
        seen["nodes"] = len({node for node, _ in places.values()})
        seen["gpus each"] = [len(gpus.split(",")) for _, gpus in places.values()]
        seen["shares"] = [await ask(first_addresses[0], "share")]
        [survivor] = [address for address in places if places[address][0] != second.node_id]
        try:
            async with trpc.connect(survivor) as stranger:
                await stranger.info()
        except trpc.RPCAuthError:
            seen["stranger"] = "refused"

        prompts = [[n] * 9 for n in range(16)]
        streams = [router.generate(prompt, max_tokens=20) for prompt in prompts]
        answers = [await take(stream, 5) for stream in streams]
        seen["streams each"] = [worker["requests"] for worker in await router.fetch_workers()]
        await anyio.to_thread.run_sync(lambda: cluster.remove_node(second, allow_graceful=False))

        def replaced(view):
            ready = {address for address, worker in view.items() if worker["state"] == "ready"}
            return len(ready) == len(view) == 2 and ready != set(first_addresses)

        await until(router, replaced)
        for address in await addresses(router):
            await ask(address, "release")
        for deltas, stream in zip(answers, streams, strict=True):
            deltas += await rest(stream)
        seen["whole answers"] = sum(
            tokens_in(deltas) == answer(prompt, 20)
            for prompt, deltas in zip(prompts, answers, strict=True)
        )
        [heir] = set(await addresses(router)) - {survivor}
        seen["the replacement served"] = await ask(heir, "requests_seen") > 0
        pids = [await ask(address, "pid") for address in (survivor, heir)]
    seen["ended"] = [ends_within(pid, 20) for pid in pids]
    halves = gpu_worker.ray.launch(PlacedEngine, workers=2, gpus_per_worker=0.5, key=KEY)
    async with halves as router:
        seen["shares"] += [await ask(address, "share") for address in await addresses(router)]
    seen["load error"] = await error_of(gpu_worker.ray.launch(broken_engine, workers=1))
    seen["no room"] = await error_of(
        gpu_worker.ray.launch(ToyEngine, workers=1, gpus_per_worker=3, placement_timeout=0.1)
    )
    return seen


def main(folder):
    cluster = Cluster()
    cluster.add_node(**NODE, no_monitor=True, _system_config=QUICK_TO_NOTICE)
    second = cluster.add_node(**NODE)
    ray.init(address=cluster.address, _node_ip_address="127.0.0.1")
    seen = anyio.run(lose_a_node, cluster, second, backend="trio")
    with open(f"{folder}/seen.json", "w") as report:
        json.dump(seen, report)
    sys.stdout.flush()
    os._exit(0)  # The cluster ends with the namespace.
