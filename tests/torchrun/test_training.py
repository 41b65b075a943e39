"""torchrun starts `trpc serve` on two hosts, and a group by address trains a model over TLS."""

import contextlib
import json
import os
import signal
import subprocess
import sys

import psutil
import pytest

from ..framework.certificates import Authority
from ..framework.faults.namespaces import two_hosts
from ..framework.faults.watching import PATIENCE
from ..framework.processes import Processes
from . import driver, trainer

RANKS_ON_HOSTS = (2, 1)
PORT = 5555


class Job(Processes):
    """The driver is on the first host. The last rank is alone on the second."""

    def __init__(self, hosts, authority):
        super().__init__()
        self.hosts = hosts
        self.addresses = [
            f"tls://{host.ip}:{PORT + number}"
            for host, count in zip(hosts, RANKS_ON_HOSTS, strict=True)
            for number in range(count)
        ]
        self._authority = authority

    def train(self, last_ranks_action):
        """Returns once the model is trained, with the last rank's pid."""
        self._launchers = [self._torchrun(node) for node in range(len(self.hosts))]
        files = self._authority.file, self._authority.issue("driver")
        command = [sys.executable, "-m", driver.__name__, *files, last_ranks_action]
        self._driver = self.start(*self.hosts[0].command(*command, *self.addresses))
        report = json.loads(self._driver.stdout.readline())
        assert [rank for rank, _ in report["ranks"]] == [0, 1, 2]
        assert report["weights"] == [report["weights"][0]] * 3
        assert report["weights"][0] == pytest.approx(driver.TRUE_WEIGHTS, abs=0.01)
        return report["ranks"][-1][1]

    def wait_until_the_last_rank_waits(self):
        assert "waiting\n" in self._launchers[-1].stdout

    def error(self):
        """The driver must have been told, and have left its block, within PATIENCE."""
        assert self._driver.wait(PATIENCE) == 0
        return json.loads(self._driver.stdout.readline())

    def health(self, rank):
        command = ["health", self.addresses[rank], *self._tls_options("probe")]
        command = self.hosts[0].command(sys.executable, "-m", "trpc", *command)
        return self.start(*command, stderr=subprocess.STDOUT).communicate()[0]

    def _tls_options(self, name):
        return [f"--tls-cert={self._authority.issue(name)}", f"--tls-ca={self._authority.file}"]

    def _torchrun(self, node):
        host = self.hosts[node]
        command = host.command(
            *(sys.executable, "-m", "torch.distributed.run", "--nnodes=2", f"--node-rank={node}"),
            *(f"--nproc-per-node={RANKS_ON_HOSTS[node]}", f"--master-addr={self.hosts[0].ip}"),
            *("--no-python", "trpc", "serve", f"{trainer.__name__}:Trainer", "--arg=lr=0.2"),
            *("--one-thread", f"--bind=tls://0.0.0.0:{PORT}", "--rank-ports"),
            *self._tls_options(host.ip),
        )
        path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
        env = os.environ | {"GLOO_SOCKET_IFNAME": "cable", "PATH": path}
        launcher = self.start(*command, env=env)
        self.callback(_kill_ranks, psutil.Process(launcher.pid))
        return launcher


def _kill_ranks(launcher):
    """torchrun puts each in a process group of its own."""
    with contextlib.suppress(psutil.NoSuchProcess):
        launcher.suspend()
        for rank in launcher.children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                rank.kill()


@pytest.fixture
def job(tmp_path):
    with two_hosts() as hosts, Job(hosts, Authority(tmp_path)) as job:
        yield job


def test_a_rank_that_raises_is_named_and_those_that_wait_for_it_fail_their_probes(job):
    job.train("raise")
    error = job.error()
    assert error["message"].startswith(f"rank 2 at {job.addresses[2]}: ")
    assert "ValueError: bad shard" in error["message"]
    assert "is held by a call that was cancelled" in job.health(0)
    assert job.health(2) == "healthy\n"


def test_a_rank_that_is_killed_is_named(job):
    pid = job.train("wait")
    job.wait_until_the_last_rank_waits()
    os.kill(pid, signal.SIGKILL)
    error = job.error()
    assert error["is_lost"]
    assert f"rank 2 at {job.addresses[2]}" in error["message"]


def test_a_rank_that_is_cut_off_is_named(job):
    job.train("wait")
    job.wait_until_the_last_rank_waits()
    with job.hosts[1].dropping_all_packets():
        error = job.error()
    assert error["is_lost"]
    assert f"rank 2 at {job.addresses[2]}" in error["message"]
