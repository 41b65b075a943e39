"""Running `gpu-worker`, and watching processes end."""

import os
import select
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

ROOT = Path(__file__).parents[2]
GPU_WORKER = [sys.executable, "-m", "gpu_worker"]
SCRIPTED = ["--engine", "tests.worker.scripted_engine:ScriptedEngine"]


def run(*args, **options):
    options = {"cwd": ROOT, "capture_output": True, "encoding": "utf-8", **options}
    return subprocess.run([*GPU_WORKER, *map(str, args)], **options)


@contextmanager
def started(*args, command=GPU_WORKER, **options):
    options = {"cwd": ROOT, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options}
    with subprocess.Popen([*command, *map(str, args)], text=True, **options) as process:
        try:
            yield process
        finally:
            process.terminate()  # torchrun leaves its ranks behind if it is killed outright.
            try:
                process.wait(30)
            finally:
                process.kill()


def last_word_of(stream, marker):
    """Read up to the line that holds `marker`."""
    seen = []
    for line in stream:
        if marker in line:
            return line.split()[-1]
        seen.append(line)
    raise AssertionError(f"no {marker!r} in:\n{''.join(seen)}")


@contextmanager
def serving(*args, bind="tcp://127.0.0.1:0", **options):
    with started("serve", *args, "--bind", bind, **options) as process:
        process.address = last_word_of(process.stderr, "Serving ")
        yield process


def ends_within(pid, seconds):
    try:
        descriptor = os.pidfd_open(pid)
    except ProcessLookupError:
        return True
    try:
        return bool(select.select([descriptor], [], [], seconds)[0])
    finally:
        os.close(descriptor)
