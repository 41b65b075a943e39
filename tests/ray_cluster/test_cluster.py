"""`trpc.ray.Cluster` on a real cluster: two nodes, each in a network namespace of its own."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from ..framework.faults.namespaces import two_hosts
from ..framework.processes import ROOT, Processes

pytestmark = pytest.mark.timeout(400)

RAY = str(Path(sys.executable).with_name("ray"))
# With process ids of its own, a node ends whole when its first process is killed.
OWN_PROCESSES = ["unshare", "--pid", "--mount-proc", "--kill-child"]
NODE = ["--block", "--num-cpus=3", "--num-gpus=2", "--object-store-memory=80000000"]
# Ray's own default takes some 20 s to call a node dead.
QUICK_TO_NOTICE = '{"health_check_initial_delay_ms": 0, "health_check_period_ms": 1000}'


@pytest.fixture(scope="module")
def seen():
    pytest.importorskip("ray")
    # pytest's own folders are too deep for the paths of Ray's sockets.
    with two_hosts() as hosts, tempfile.TemporaryDirectory() as folder, Processes() as processes:
        env = os.environ | {
            "PYTHONPATH": str(ROOT),
            "PYTHONUNBUFFERED": "1",
            "RAY_TMPDIR": folder,
            "RAY_AUTH_MODE": "disabled",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_enable_worker_prestart": "0",
            "RAY_prestart_worker_first_driver": "0",
            "GLOO_SOCKET_IFNAME": "cable",
        }

        def start_node(host, *arguments):
            command = [RAY, "start", *NODE, f"--node-ip-address={host.ip}", *arguments]
            node = processes.start(*host.command(*OWN_PROCESSES, *command), env=env)
            assert any("Ray runtime started" in line for line in node.stdout)
            return node

        head, second = hosts
        quick = f"--system-config={QUICK_TO_NOTICE}"
        first_node = start_node(head, "--head", "--include-dashboard=false", quick)
        second_node = start_node(second, f"--address={head.ip}:6379")
        # A driver shares its node's process ids: Ray watches its workers by them.
        [init] = Path(f"/proc/{first_node.pid}/task/{first_node.pid}/children").read_text().split()
        enter = ["nsenter", f"--target={init}", "--net", "--pid", "--mount", f"--wd={ROOT}"]
        scenario = [sys.executable, "-m", f"{__package__}.scenario", head.ip, f"{folder}/seen"]
        driver = processes.start(*enter, *scenario, env=env, stderr=subprocess.STDOUT)
        for line in driver.stdout:
            print(line, end="")
            if line == "kill the second node\n":
                second_node.kill()
        assert driver.wait() == 0
        return json.loads(Path(folder, "seen").read_text()) | {"ips": [head.ip, second.ip]}


def test_a_pools_members_are_spread_each_with_a_gpu_its_env_and_a_key(seen):
    assert sorted(seen["hosts"]) == seen["ips"]
    assert seen["gpus and env"] == [[1, "0"], [1, "1"]]
    assert seen["stranger"] == "RPCAuthError"
    assert seen["logs"] == ["[member 0 of Placed] hello", "[member 1 of Placed] hello"]


def test_a_pool_survives_the_kill_of_a_node_and_no_idempotent_call_fails(seen):
    assert seen["calls in flight at the kill"] > 0
    assert seen["failures"] == []
    assert seen["hosts afterwards"] == [seen["ips"][0]] * 2
    assert sorted(seen["restarts"]) == [0, 1]


def test_a_pool_rolls_and_leaving_its_block_ends_every_actor(seen):
    assert seen["members kept by a roll"] == 0
    assert seen["actors left"] == 0


def test_a_group_spans_the_nodes_and_names_a_rank_that_dies(seen):
    assert sorted(seen["hosts of ranks"]) == seen["ips"]
    assert seen["all_reduce"] == [3, 3]
    assert "rank 1 of Collective" in seen["lost rank"]


def test_a_failed_start_and_a_lack_of_room_are_raised_with_their_cause(seen):
    assert "member 0 of broken failed to start: FileNotFoundError" in seen["failed start"]
    assert "no room for member 0 of Placed" in seen["no room"]


def test_a_teardown_that_raises_or_outlasts_its_grace_is_handed_to_the_owner(seen):
    well, raises, hangs = seen["stops"]
    assert well == "None"
    assert "member 0 failed in its teardown: OSError: the disk is full" in raises
    assert "RPCTimeout('member 0 was killed: its teardown outlasted grace=1 s" in hangs
