"""The soak's hold on one process: its reports, its signals and its end."""

import json
import os
import subprocess
import sys
from contextlib import asynccontextmanager
from pathlib import Path

import trio

from ..framework.processes import ROOT
from .client import HUNG_SECONDS


class Child:
    def __init__(self, name, process, findings):
        self.name = name
        self.process = process
        self.state = {}
        self._findings = findings
        self._news = trio.Event()
        self._is_expected_to_end = False

    async def wait_until(self, condition, what):
        """Wait for a report that meets the condition. To wait in vain is a finding."""
        with trio.move_on_after(2 * HUNG_SECONDS):
            while not (self.state and condition(self.state)):
                await self._news.wait()
            return
        self._note(self._findings.hung, f"never {what}; its state is {self.state}")

    async def kill(self):
        self._is_expected_to_end = True
        self.process.kill()
        await self.process.wait()

    async def stop(self):
        self._is_expected_to_end = True
        await self.process.stdin.aclose()
        await self._expect_exit(0)

    async def end_by(self, signal_number, status):
        self._is_expected_to_end = True
        self.process.send_signal(signal_number)
        await self._expect_exit(status)

    async def _expect_exit(self, status):
        with trio.move_on_after(HUNG_SECONDS):
            if await self.process.wait() != status:
                self._note(self._findings.wrong, f"exited with {self.process.returncode}")
            return
        self._note(self._findings.hung, f"did not exit with {status}")

    def sample(self):
        # Shared memory is left out of the size, but each segment holds a descriptor.
        folder = Path(f"/proc/{self.process.pid}")
        kibibytes = int((folder / "status").read_text().split("RssAnon:")[1].split()[0])
        self._findings.samples[self.name, "MiB"].append(kibibytes / 1024)
        self._findings.samples[self.name, "descriptors"].append(len(os.listdir(folder / "fd")))

    async def listen(self):
        rest = b""
        async for data in self.process.stdout:
            *lines, rest = (rest + data).split(b"\n")
            for line in lines:
                self._hear(json.loads(line))
        self._findings.counts.update(self.state.get("counts", {}))
        if not self._is_expected_to_end:
            raise RuntimeError(f"the {self.name} died with {await self.process.wait()}")

    def _hear(self, report):
        match report:
            case {"state": state}:
                self.state = state
                self._news.set()
                self._news = trio.Event()
            case {"warning": text}:
                self._findings.warnings[text] += 1
            case {"wrong": text}:
                self._note(self._findings.wrong, text)
            case {"hung": text}:
                self._note(self._findings.hung, f"has waited too long for {text}")

    def _note(self, findings, text):
        findings.append(text)
        print(f"{self.name}: {text}", flush=True)


@asynccontextmanager
async def child(role, backend, targets, findings, prefix):
    """A server or a client that has made its first report. It is killed if it outlasts this."""
    command = [
        *prefix,
        sys.executable,
        "-m",
        f"{__package__}.{role}",
        json.dumps([backend, targets]),
    ]
    process = await trio.lowlevel.open_process(
        command,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        cwd=ROOT,
        # Left to choose its threshold, glibc keeps freed arrays, which would look like a leak.
        env=os.environ | {"OMP_NUM_THREADS": "1", "MALLOC_MMAP_THRESHOLD_": "131072"},
    )
    started = Child(f"{backend} {role}", process, findings)
    async with process.stdin, process.stdout, trio.open_nursery() as nursery:
        nursery.start_soon(started.listen)
        try:
            await started.wait_until(bool, "started")
            yield started
        finally:
            with trio.CancelScope(shield=True):
                await started.kill()
