"""Every CUDA test, and then the CUDA benchmark, in under ten minutes and with no network.

The host must have the extra `worker`, Triton, pip, psutil, hypothesis, pytest and pytest-timeout.
What else is needed, `python -m tests.cuda.wheels` gathers beforehand, where there is a network.
"""

import argparse
import os
import platform
import signal
import subprocess
import sys
import sysconfig
import tempfile
import time
from contextlib import suppress

from .wheels import ROOT, WHEELS

# A part that runs past its seconds is killed, and the next still runs.
_PARTS = {
    "tests": (300, "pytest -m cuda --continue-on-collection-errors --durations=5"),
    "benchmark": (270, "benchmarks.engine.cuda --device {device}"),
}
_HAS_GPU = "import sys, torch; sys.exit(not torch.cuda.is_available())"


def _install_wheels(folder: str) -> None:
    if wheels := sorted(WHEELS.glob("*.whl")):
        options = ["--quiet", "--no-index", "--no-deps", "--target", folder]
        if subprocess.run([sys.executable, "-m", "pip", "install", *options, *wheels]).returncode:
            host = f"--python {sysconfig.get_python_version()} --machine {platform.machine()}"
            sys.exit(f"The wheels did not install. For this host, gather them with {host}.")
    else:
        print(f"There are no wheels in {WHEELS}, so this Python's own packages must do.")


def _run(module: str, seconds: float, env: dict[str, str]) -> str:
    command = [sys.executable, "-m", *module.split()]
    with subprocess.Popen(command, cwd=ROOT, env=env, start_new_session=True) as process:
        try:
            return "FAILED" if process.wait(seconds) else "passed"
        except subprocess.TimeoutExpired:
            return "TIMED OUT"
        finally:
            # A worker that a part leaves behind would hold on to the GPU's memory.
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tests.cuda", description=__doc__)
    parser.add_argument("--only", choices=_PARTS)
    parser.add_argument(
        "--device",
        choices=["cuda", "cpu"],
        default="cuda",
        help="cpu is a rehearsal with no GPU: the tests skip, and the benchmark's model is tiny",
    )
    args = parser.parse_args()
    if args.device == "cuda" and subprocess.run([sys.executable, "-c", _HAS_GPU]).returncode:
        parser.exit(1, "torch sees no GPU here, so nothing was run. --device cpu rehearses.\n")
    # A job's time limit sends SIGTERM, which must end the part that is running too.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    outcomes: dict[str, tuple[str, float]] = {}
    with tempfile.TemporaryDirectory() as packages:
        _install_wheels(packages)
        paths = filter(None, [str(ROOT), packages, os.environ.get("PYTHONPATH")])
        env = os.environ | {
            "PYTHONPATH": os.pathsep.join(paths),
            "PYTHONUNBUFFERED": "1",
            "HF_HUB_OFFLINE": "1",
            # Warnings are errors in the tests, and the host's other plugins may raise some.
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
            "PYTEST_ADDOPTS": f"-p timeout -p trio {os.environ.get('PYTEST_ADDOPTS', '')}",
        }
        if args.device == "cpu":
            env["TRITON_INTERPRET"] = "1"
        for name in [args.only] if args.only else _PARTS:
            seconds, module = _PARTS[name]
            started = time.monotonic()
            outcome = _run(module.format(device=args.device), seconds, env)
            outcomes[name] = outcome, time.monotonic() - started
    for name, (outcome, elapsed) in outcomes.items():
        print(f"{name} on {args.device}: {outcome} in {elapsed:.0f} s")
    return int(any(outcome != "passed" for outcome, _ in outcomes.values()))


if __name__ == "__main__":
    sys.exit(main())
