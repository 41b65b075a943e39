"""Two hosts on one machine: network namespaces, joined by a cable and by nothing else."""

import os
import shlex
import shutil
import subprocess
import sys
import textwrap
from contextlib import ExitStack, contextmanager

import pytest


class Host:
    def __init__(self, name, ip):
        self.name = name
        self.ip = ip

    def command(self, *arguments):
        return ["ip", "netns", "exec", self.name, *arguments]

    def python(self, source, *arguments):
        return self.command(sys.executable, "-uc", textwrap.dedent(source), *arguments)

    @contextmanager
    def dropping_all_packets(self):
        self._nft("add table inet cut; add chain inet cut arrivals " + _DROP_ON_INPUT)
        yield
        self._nft("delete table inet cut")

    def _nft(self, script):
        subprocess.run(self.command("nft", script), check=True)


_DROP_ON_INPUT = "{ type filter hook input priority 0; policy drop; }"


def _ip(command):
    subprocess.run(["ip", *command.split()], check=True)


@contextmanager
def two_hosts():
    if os.geteuid() or not all(map(shutil.which, ["ip", "nft"])):
        pytest.skip("network namespaces need root, iproute2 and nftables")
    hosts = [Host(f"trpc-{os.getpid()}-{number}", f"192.0.2.{number}") for number in (1, 2)]
    with ExitStack() as cleanup:
        for host in hosts:
            made = subprocess.run(["ip", "netns", "add", host.name], capture_output=True, text=True)
            if made.returncode:
                pytest.skip(f"cannot make a network namespace here: {made.stderr.strip()}")
            cleanup.callback(_ip, f"netns delete {host.name}")
        _ip(f"-n {hosts[0].name} link add cable type veth peer name cable netns {hosts[1].name}")
        for host in hosts:
            _ip(f"-n {host.name} address add {host.ip}/24 dev cable")
            _ip(f"-n {host.name} link set cable up")
            _ip(f"-n {host.name} link set lo up")
        yield hosts


def with_own_resolver(folder, *command):
    """The command, with no network but loopback, and no names but those in its own /etc/hosts."""
    if os.geteuid() or not all(map(shutil.which, ["ip", "unshare"])):
        pytest.skip("namespaces need root, iproute2 and util-linux")
    unshare = ["unshare", "--mount", "--net"]
    if (made := subprocess.run([*unshare, "true"], capture_output=True, text=True)).returncode:
        pytest.skip(f"cannot make a namespace here: {made.stderr.strip()}")
    steps = ["ip link set lo up"]
    for name, text in {
        "hosts": "",
        "nsswitch.conf": "hosts: files",
        "host.conf": "multi on",
    }.items():
        (folder / name).write_text(text + "\n")
        steps.append(f"mount --bind {shlex.quote(str(folder / name))} /etc/{name}")
    return [*unshare, "sh", "-c", " && ".join([*steps, 'exec "$@"']), "sh", *command]
