"""What works in a plain script works in one that spawns, and in its children."""

import compileall
import multiprocessing
import os
import signal
import subprocess
import sys
import textwrap
import time
import zipapp

import pytest

import trpc

from ..faults.watching import PATIENCE
from ..processes import ROOT

FORK = multiprocessing.get_context("fork")


def _interrupt_itself():
    # From Python 3.13, a fork of any thread but the main one misses a signal that comes while it
    # runs Python code. `raise_signal` runs the handler itself.
    try:
        signal.raise_signal(signal.SIGINT)
    except KeyboardInterrupt:
        os._exit(42)


class Forker:
    def sizes(self, numbers):
        with FORK.Pool(2) as pool:
            return pool.map(abs, numbers)

    def terminate_at_once(self):
        helper = FORK.Process(target=time.sleep, args=[PATIENCE])
        helper.start()
        helper.terminate()
        helper.join()
        return helper.exitcode

    def interrupt(self):
        helper = FORK.Process(target=_interrupt_itself)
        helper.start()
        helper.join()
        return helper.exitcode


@pytest.mark.parametrize("loop", ["asyncio", "trio", "uvloop"])
def test_a_fork_inherits_none_of_the_childs_signal_handling(loop):
    quiet = {"PYTHONWARNINGS": "ignore::DeprecationWarning"}  # of forks beside threads
    with trpc.spawn(Forker, backend=loop, env=quiet) as forker:
        for _ in range(10):
            assert forker.sizes([-1, 2]).remote(timeout=PATIENCE) == [1, 2]
            assert forker.terminate_at_once().remote() == -signal.SIGTERM
        assert forker.interrupt().remote() == 42
        assert trpc.connection(forker).state == "ready"


def run(*arguments, cwd, **options):
    env = {name: value for name, value in os.environ.items() if name != "PYTHONUNBUFFERED"}
    return subprocess.run(
        [sys.executable, *arguments],
        **{"capture_output": True, "text": True, "timeout": 3 * PATIENCE} | options,
        env=env | {"PYTHONPATH": str(ROOT)},
        cwd=cwd,
    )


def run_source(source, folder, *flags, **options):
    (folder / "app.py").write_text(textwrap.dedent(source))
    return run(*flags, "app.py", cwd=folder, **options)


_USES_A_PROCESS_POOL = """
    import multiprocessing, sys
    from concurrent.futures import ProcessPoolExecutor

    def cube(number):
        return number**3

    class Cubes:
        def of(self, number):
            with ProcessPoolExecutor(1, multiprocessing.get_context(sys.argv[1])) as pool:
                return pool.submit(cube, number).result(), type(self).__module__

    def main():
        import trpc

        with trpc.spawn(Cubes) as cubes:
            print(*cubes.of(2).remote())

    if __name__ == "__main__":
        if "inside" in sys.argv:
            (process := multiprocessing.get_context("spawn").Process(target=main)).start()
            process.join()
        else:
            main()
"""


@pytest.mark.parametrize(
    "command",
    [
        "app.py spawn",
        "app.py forkserver",
        "app.py spawn inside",
        "app.pyc spawn",
        "-m package.app spawn",
        "-m cProfile -o profile app.py spawn",
        # multiprocessing itself cannot start a fresh interpreter for a file called __main__.py.
        "-m package fork",
        "folder fork",
        "folder.pyz fork",
    ],
)
def test_a_service_in_the_main_script_uses_processes_however_python_was_started(command, tmp_path):
    source = textwrap.dedent(_USES_A_PROCESS_POOL)
    for folder in ("package", "folder"):
        (tmp_path / folder).mkdir()
    for name in ("app.py", "folder/__main__.py"):
        (tmp_path / name).write_text(source)
    for name in ("package/app.py", "package/__main__.py"):
        (tmp_path / name).write_text(f"from . import neighbour\n{source}")
    (tmp_path / "package/neighbour.py").touch()
    compileall.compile_file(tmp_path / "app.py", legacy=True, quiet=1)
    zipapp.create_archive(tmp_path / "folder")
    done = run(*command.split(), cwd=tmp_path)
    assert done.stdout == "8 __main__\n", done.stderr


def test_a_class_under_the_guard_is_told_to_move_out(tmp_path):
    source = """
        import trpc
        if __name__ == "__main__":
            class Hidden: pass
            trpc.spawn(Hidden).__enter__()
    """
    assert "define it outside `if __name__" in run_source(source, tmp_path).stderr


def test_a_child_that_crashes_has_written_its_lines_and_its_stack(tmp_path):
    source = """
        import ctypes, resource, trpc

        class Job:
            def work(self):
                print("step 1")
                resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
                ctypes.string_at(0)

        if __name__ == "__main__":
            with trpc.spawn(Job) as job:
                job.work().remote()
    """
    done = run_source(source, tmp_path)
    assert done.stdout == "step 1\n"
    assert "line 8 in work" in done.stderr
    assert "was killed by SIGSEGV" in done.stderr


_WITHOUT_STANDARD_STREAMS = """
    import os, signal, sys, trpc

    class Flags:
        def read(self):
            os.write(1, b"noise") if sys.stdout else None
            return __debug__, sys.flags.utf8_mode

    if __name__ == "__main__":
        report = open("report", "w")
        for fd in (0, 1, 2):
            os.close(fd)
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        with (child := trpc.spawn(Flags)) as flags:
            print(*flags.read().remote(), file=report, flush=True)
            os.kill(child.pid, signal.SIGTERM)
            os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOWAIT)
"""


def test_a_child_has_the_interpreters_flags_and_needs_no_standard_streams(tmp_path):
    run_source(_WITHOUT_STANDARD_STREAMS, tmp_path, "-O", "-X", "utf8")
    assert (tmp_path / "report").read_text() == "False 1\n"
