"""What users install works in a clean environment, far from the checkout."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
pytestmark = pytest.mark.timeout(1800)

ROUND_TRIP = """
import importlib.resources, importlib.util, sys
import trio
import gpu_worker, trpc

class Counter:
    async def up_to(self, n):
        for i in range(n):
            yield i

async def main():
    async with trpc.spawn(Counter) as counter:
        print([i async for i in counter.up_to(3)])

if __name__ == "__main__":
    assert trpc.__file__.startswith(sys.prefix)
    assert not any(map(importlib.util.find_spec, ["torch", "numpy", "opentelemetry", "nvtx"]))
    for package in (trpc, gpu_worker):
        assert (importlib.resources.files(package) / "py.typed").is_file()
    trio.run(main)
"""


class Environment:
    def __init__(self, folder):
        self.folder = folder
        self.variables = {k: v for k, v in os.environ.items() if k != "PYTHONPATH"}
        subprocess.run([sys.executable, "-m", "venv", folder / "venv"], check=True)

    def start(self, program, *words):
        return subprocess.Popen(
            [self.folder / "venv" / "bin" / program, *words],
            cwd=self.folder,
            env=self.variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def run(self, program, *words, status=0):
        with self.start(program, *words) as process:
            output, errors = process.communicate()
        assert process.returncode == status, output + errors
        return errors if status else output

    def install(self, name, url):
        constraints = f"--constraint={ROOT / 'constraints-torch.txt'}"
        self.run("pip", "install", "--no-compile", constraints, f"{name} @ {url}")


@pytest.fixture
def environment():
    # Not tmp_path, which pytest keeps: this grows to a gigabyte.
    with tempfile.TemporaryDirectory(prefix="trpc-") as folder:
        yield Environment(Path(folder))


@pytest.fixture(params=["wheel", "git"])
def url(request, environment):
    if request.param == "git":
        # Older pips take `name @ URL` only if the URL has a host.
        return ROOT.as_uri().replace("file://", "git+file://localhost", 1)
    environment.run("pip", "wheel", "--no-deps", ROOT)
    (wheel,) = environment.folder.glob("*.whl")
    return wheel.as_uri()


def test_it_serves_calls_when_bare_and_a_model_with_the_extra(environment, url):
    environment.install("trio-trpc", url)
    (environment.folder / "round_trip.py").write_text(ROUND_TRIP)
    assert environment.run("python", "round_trip.py") == "[0, 1, 2]\n"
    with environment.start("trpc", "serve", "statistics", "--bind=tcp://127.0.0.1:0") as server:
        try:
            address = server.stdout.readline().strip()
            assert environment.run("trpc", "call", address, "median", "[3, 1, 2]") == "2\n"
        finally:
            server.terminate()
    assert server.returncode == 0
    for extra in ("otel", "nvtx"):
        assert f"extra `{extra}`" in environment.run(
            "python", "-c", f"import trpc.{extra}", status=1
        )
    assert "extra" in environment.run("gpu-worker", "generate", "Hello", status=1)

    environment.install("trio-trpc[worker]", url)
    question = ("What is the capital of France?", "--chat", "--temperature=0", "--max-tokens=16")
    answer = environment.run("gpu-worker", "generate", *question, "--json")
    assert "Paris" in json.loads(answer)["text"]
