"""`trpc.spawn`: the block owns the process, and all that the process starts."""

import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import anyio
import pytest

import trpc

from .faults import factories
from .faults.subject import Subject
from .faults.watching import OTHER_BACKEND, PATIENCE, Outcomes, all_end, error_of
from .processes import holdings


def is_gone(pid):
    """Not even a zombie is left."""
    return not Path(f"/proc/{pid}").exists()


async def test_async_with_gives_a_client_and_leaves_nothing_behind(backend):
    before = holdings()
    child = trpc.spawn(
        factories.Configured,
        args=[(1, 2), Subject],
        kwargs={"timeout": b"x" * 2_000_000},
        env={"FLAVOUR": "mint"},
        backend=OTHER_BACKEND[backend],
    )
    async with child as client:
        assert await client.given() == ([(1, 2), "Subject"], {"timeout": b"x" * 2_000_000}, "mint")
        assert await client.pid() == child.pid != os.getpid()
        assert trpc.connection(client).address.startswith("unix://")
    assert is_gone(child.pid)
    after = holdings()
    assert after["threads"] <= before["threads"]
    assert after["descriptors"].items() <= before["descriptors"].items()
    await error_of(client.pid(), trpc.RPCCancelled)


def test_with_gives_a_blocking_client_and_lets_the_service_tidy_up(tmp_path):
    diary = tmp_path / "diary"
    child = trpc.spawn(factories.tidy, args=[str(diary)], max_message_size=1000)
    with child as client:
        assert isinstance(client, trpc.RPCClient)
        assert client.get_server_attr("max_message_size") == 1000
        descendants = client.fork().remote(), client.start_program().remote()
        with all_end(*descendants):
            child.__exit__(None, None, None)
    assert is_gone(child.pid)
    assert diary.read_text() == "tidied up"
    with pytest.raises(RuntimeError, match="only once"), child:
        pass


def _local():
    class Local:
        pass

    return Local


@pytest.mark.parametrize(
    "code", [lambda: Subject(), _local(), Subject().echo], ids=["lambda", "local", "bound"]
)
def test_what_a_child_cannot_import_is_refused_before_it_starts(code):
    for arguments in ({"factory": code}, {"factory": Subject, "args": [code]}):
        with pytest.raises(TypeError, match="top level of a module, not a lambda"):
            trpc.spawn(**arguments)


def test_bad_arguments_and_options_are_refused_before_it_starts():
    with pytest.raises(trpc.RPCEncodeError, match=r"arguments of .*Subject"):
        trpc.spawn(Subject, args=[object()])
    with pytest.raises(TypeError, match="did you mean 'num_workers'"):
        trpc.spawn(Subject, workers=2)
    with pytest.raises(ValueError, match="another process"):
        trpc.spawn(Subject, address="inproc://here")


_MAIN_SCRIPT = """
    import dataclasses, sys, trpc
    from neighbour import GREETING

    @trpc.register
    @dataclasses.dataclass
    class Name:
        text: str

    class Greeter:
        def __init__(self, name):
            self.name = name

        def greet(self):
            return Name(f"{GREETING} {self.name.text} {sys.argv[1]}")

    if __name__ == "__main__" or sys.argv[1] == "unguarded":
        with trpc.spawn(Greeter, args=[Name("from")]) as greeter:
            print(greeter.greet().remote())
"""


@pytest.fixture
def run_script(tmp_path):
    (tmp_path / "neighbour.py").write_text("GREETING = 'hello'")
    (tmp_path / "my script.py").write_text(textwrap.dedent(_MAIN_SCRIPT))

    def run(*arguments):
        command = [sys.executable, *arguments]
        return subprocess.run(command, capture_output=True, text=True, timeout=3 * PATIENCE)

    run.path = str(tmp_path / "my script.py")
    return run


def test_a_class_in_the_main_script_works_with_its_types_and_its_neighbours(run_script):
    result = run_script(run_script.path, "afar")
    assert (result.stdout, result.stderr) == ("Name(text='hello from afar')\n", "")


def test_a_main_script_without_a_guard_is_told_to_add_one(run_script):
    assert 'if __name__ == "__main__"' in run_script(run_script.path, "unguarded").stderr


def test_a_class_of_an_interactive_session_is_refused_with_the_cure(run_script):
    result = run_script("-c", "import trpc\nclass Typed: pass\ntrpc.spawn(Typed)")
    assert "move it into a module" in result.stderr


async def test_a_child_that_raises_while_it_loads_raises_its_traceback(backend):
    child = trpc.spawn(factories.raise_while_loading)
    error = await error_of(child.__aenter__(), trpc.RPCRemoteError)
    assert repr(error.cause) == "FileNotFoundError('no such checkpoint')"
    assert "in raise_while_loading" in error.traceback
    assert is_gone(child.pid)


@pytest.mark.parametrize(
    ("factory", "end"),
    [(factories.crash_while_loading, "SIGKILL"), (factories.exit_while_loading, "code 3")],
)
def test_a_child_that_dies_while_it_loads_raises_its_signal_or_code(factory, end):
    with pytest.raises(trpc.RPCConnectionLost, match=f"the loader .*{end}") as caught:
        with trpc.spawn(factory, name="the loader", connect_timeout=3600):
            pass
    assert not caught.value.may_have_run


async def test_a_slow_load_is_no_timeout_and_cancelling_it_ends_the_child(tmp_path, backend):
    os.mkfifo(pipe := tmp_path / "pid")
    child = trpc.spawn(factories.load_for_ever, args=[str(pipe)], connect_timeout=0.001)
    with open(os.open(pipe, os.O_RDWR), "rb") as loading:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(child.__aenter__)
            await anyio.wait_readable(loading)
            tasks.cancel_scope.cancel()
    assert is_gone(child.pid)


@pytest.mark.parametrize(
    ("scheme", "death", "end"),
    [
        ("unix", {"signal_name": "SIGKILL"}, "SIGKILL"),
        ("ipc", {"code": 7}, "code 7"),
        ("tcp", {"signal_name": "SIGHUP"}, "SIGHUP"),
    ],
)
async def test_a_death_fails_the_calls_and_names_the_signal_or_code(
    scheme, death, end, make_address
):
    address = make_address(scheme)
    child = trpc.spawn(Subject, address=address, heartbeat_timeout=3600)
    async with child as client:
        with all_end(await client.fork(in_c=True)):
            async with anyio.create_task_group() as tasks:
                calls = Outcomes(tasks)
                calls.start(client.wait_for("never"))
                await client.saw("waiting")
                calls.start(client.die(**death))
        calls.append(await error_of(client.echo(1)))
    assert [type(error) for error in calls] == [trpc.RPCConnectionLost] * 3
    assert all(end in str(error) and end in str(error.cause) for error in calls)
    assert [error.may_have_run for error in calls] == [True, True, False]
    assert not os.path.exists(address.partition("://")[2])


async def test_an_error_in_the_block_comes_out_as_itself_and_a_stuck_child_is_killed(backend):
    child = trpc.spawn(factories.never_exits, thread_timeout=3600, close_timeout=3600)
    with anyio.fail_after(PATIENCE), pytest.raises(KeyError):
        async with child as client:
            await client.hold_the_gil_for_ever().remote_async(need_response=False)
            raise KeyError
    assert is_gone(child.pid)


_PARENT = """
    import trpc
    from tests.framework.faults import factories
    from tests.framework.faults.subject import fork_idle_child
    import sys

    child = trpc.spawn(factories.with_a_child_of_its_own)
    with child as client:
        family = [child.pid, client.fork().remote(), client.start_program().remote()]
        family += client.given().remote()[0]
        fork_idle_child()  # it must not keep the others alive
        print(*family, flush=True)
        if sys.argv[1] == "stuck":
            client.hold_the_gil_for_ever().remote()
        input()
"""
_AS_ON_MACOS = """
import ctypes, fcntl, os, socket
del fcntl.F_SETSIG, socket.SO_PEERCRED
for name in ("pidfd_open", "memfd_create"):
    vars(os).pop(name, None)

def find_symbol(library, name, find=ctypes.CDLL.__getitem__):
    return find(library, "no such symbol" if name == "memfd_create" else name)

ctypes.CDLL.__getitem__ = find_symbol
"""


@pytest.fixture
def without_linux(tmp_path):
    """An environment in which every Python process lacks what only Linux has."""
    (tmp_path / "sitecustomize.py").write_text(_AS_ON_MACOS)
    return os.environ | {"PYTHONPATH": str(tmp_path)}


@pytest.mark.parametrize("state", ["stuck", "without F_SETSIG"])
def test_a_killed_parent_leaves_no_child_or_grandchild(state, processes, without_linux, tmp_path):
    (folder := tmp_path / "temporary").mkdir()
    env = dict(os.environ if state == "stuck" else without_linux, TMPDIR=str(folder))
    parent = processes.script(_PARENT, state, env=env)
    family = [int(pid) for pid in parent.stdout.readline().split()]
    assert len(family) == 4
    with all_end(*family):
        if state == "stuck":
            assert parent.stdout.readline() == "holding\n"
        parent.kill()
    assert not os.listdir(folder)


def test_ctrl_c_in_the_block_ends_a_stuck_child(processes):
    source = "import signal; signal.signal(2, signal.default_int_handler)\n" + textwrap.dedent(
        _PARENT
    )
    parent = processes.script(source, "stuck", stderr=subprocess.DEVNULL)
    with all_end(parent.pid, *map(int, parent.stdout.readline().split())):
        assert parent.stdout.readline() == "holding\n"
        parent.send_signal(signal.SIGINT)


_USER_WITHOUT_LINUX = """
    import trpc
    from tests.framework.faults.subject import Subject

    assert not trpc._transport.linux.is_available
    with trpc.spawn(Subject) as client:
        assert client.echo(bytes(3 << 20)).remote() == bytes(3 << 20)
    with trpc.spawn(Subject) as client:
        client.fork().remote()
        try:
            client.die("SIGKILL").remote()
        except trpc.RPCConnectionLost as error:
            print(error)
"""


def test_without_pidfd_and_memfd_a_child_serves_ends_and_is_mourned(processes, without_linux):
    user = processes.script(_USER_WITHOUT_LINUX, env=without_linux)
    assert "was killed by SIGKILL" in user.communicate(timeout=PATIENCE)[0]
