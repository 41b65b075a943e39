"""The `trpc` command, run as users run it."""

import asyncio
import contextlib
import dataclasses
import datetime as dt
import decimal
import json
import os
import signal
import subprocess
import sys
import tempfile
import uuid

import numpy as np
import pandas as pd
import PIL.Image
import pyarrow as pa
import pytest

import trpc
from trpc._cli import main

from .processes import Processes

HOSTILE = "\x1b]0;title\x07 \x1b[2J \x9b31m \r \x7f \u202e é"
TRPC = (sys.executable, "-m", "trpc")


@trpc.register(name="test_cli.Point")
@dataclasses.dataclass
class Point:
    x: int
    y: int


ODD_VALUES = {
    "tuple": ((1, (2,)), [1, [2]]),
    "set": ({10, 9}, [9, 10]),
    "mixed set": (frozenset({1, "a"}), ["a", 1]),
    "bytes": (b"\0\xff", {"$bytes": "AP8="}),
    "not finite": ([float("nan"), -float("inf")], ["NaN", "-Infinity"]),
    "complex": (1 + 2j, {"real": 1.0, "imag": 2.0}),
    "decimal": (decimal.Decimal("0.10"), "0.10"),
    "uuid": (uuid.UUID(int=1), "00000000-0000-0000-0000-000000000001"),
    "datetime": (dt.datetime(2020, 1, 2, tzinfo=dt.UTC), "2020-01-02T00:00:00+00:00"),
    "timedelta": (dt.timedelta(minutes=1.5), 90.0),
    "keys": ({1: "a", None: "b", (1, 2): "c"}, {"1": "a", "null": "b", "[1, 2]": "c"}),
    "colliding keys": ({1: "a", "1": "b"}, [[1, "a"], ["1", "b"]]),
    "array": (np.array([[1.5, np.nan]], np.float32), [[1.5, "NaN"]]),
    "scalar": (np.int8(3), 3),
    "long double": (np.longdouble(0.5), "0.5"),
    "times": (np.array(["2020-01-02"], "M8[ns]"), ["2020-01-02T00:00:00.000000000"]),
    "frame": (
        pd.DataFrame({"n": pd.array([1, None]), "at": pd.to_datetime([None, "2020-01-02"])}),
        {
            "columns": ["n", "at"],
            "index": [0, 1],
            "data": [[1, None], [None, "2020-01-02T00:00:00"]],
        },
    ),
    "series": (pd.Series([0.5], ["a"], name="x"), {"name": "x", "index": ["a"], "data": [0.5]}),
    "table": (pa.table({"n": [1, None]}), [{"n": 1}, {"n": None}]),
    "image": (
        PIL.Image.new("L", (1, 1)),
        {"mode": "L", "size": [1, 1], "pixels": {"$bytes": "AA=="}},
    ),
    "dataclass": (Point(1, 2), {"x": 1, "y": 2}),
    "exception": (KeyError("k"), "KeyError: 'k'"),
    "surrogate": ("\udc80", "\udc80"),
}


class Service:
    def __init__(self):
        self.released = asyncio.Event()
        self.closed = asyncio.Event()

    async def echo(self, /, *args, **kwargs):
        """Give the arguments back.

        Both kinds.
        """
        return [args, kwargs]

    async def kind(self, value):
        return type(value).__name__

    async def odd_values(self):
        return {name: value for name, (value, _) in ODD_VALUES.items()}

    async def metadata(self):
        return dict(trpc.current_call().metadata)

    async def fail(self, message):
        raise KeyError(message) if message == "key" else RuntimeError(message)

    async def count(self, n: int, then_fail: bool = False):
        for i in range(n):
            yield {"i": i}
        if then_fail:
            raise RuntimeError("ran dry")

    async def endless(self):
        try:
            while True:
                yield "x" * 100
        finally:
            self.closed.set()

    async def wait_closed(self):
        await self.closed.wait()

    async def hold(self):
        yield "held"
        await self.released.wait()
        yield "released"

    async def double(self, numbers, most=None):
        async for number in numbers:
            yield 2 * number
            if number == most:
                return

    async def hostile(self):
        return HOSTILE

    hostile.__doc__ = HOSTILE


@pytest.fixture(scope="module")
def served():
    with tempfile.TemporaryDirectory(prefix="trpc-") as folder, Processes() as processes:
        server = processes.start(*TRPC, "serve", f"{__name__}:Service", f"--bind=unix://{folder}/s")
        yield server.stdout.readline().strip()


@pytest.fixture
def run(capsys, monkeypatch):
    """The command in this process, which is quicker where no signal or pipe is involved."""
    monkeypatch.delenv("TRPC_KEY", raising=False)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr("logging.lastResort", None)
    digits = sys.get_int_max_str_digits()
    yield lambda *words: (main(words), *capsys.readouterr())
    sys.set_int_max_str_digits(digits)


@pytest.fixture
def serve(processes, tmp_path):
    """Start `trpc serve` in a folder with this source as app.py. The process has an `address`."""

    def start(source, *words):
        (tmp_path / "app.py").write_text(source)
        # -P: like the installed command, it does not start with the folder on its path.
        command = [sys.executable, "-P", "-m", "trpc", "serve", "--bind=tcp://127.0.0.1:0", *words]
        process = processes.start(*command, cwd=tmp_path, stderr=subprocess.PIPE)
        process.address = process.stdout.readline().strip()
        assert process.address, process.stderr.read()
        return process

    return start


def strict_json(text):
    return json.loads(text, parse_constant=pytest.fail)


def assert_harmless(text):
    assert all(character.isprintable() or character == "\n" for character in text), ascii(text)


@pytest.mark.parametrize(
    ("words", "args", "kwargs"),
    [
        ([], [], {}),
        (["1", "-2.5", "null", '{"a": [true]}'], [1, -2.5, None, {"a": [True]}], {}),
        (["some text", '"1"', '"a=b"', "1+1=2", ""], ["some text", "1", "a=b", "1+1=2", ""], {}),
        (["timeout=1", "self=x=y", "2"], [2], {"timeout": 1, "self": "x=y"}),
        (["1", "--timeout", "60", "2"], [1, 2], {}),
        (["--", "-1e3", "--timeout"], [-1000.0, "--timeout"], {}),
    ],
)
def test_arguments_are_json_or_else_text(run, served, words, args, kwargs):
    assert run("call", served, "echo", *words) == (0, json.dumps([args, kwargs]) + "\n", "")


def test_integers_have_no_limit_and_bytes_go_both_ways(run, served):
    assert run("call", served, "echo", "9" * 5000)[1] == f"[[{'9' * 5000}], {{}}]\n"
    assert run("call", served, "kind", '{"$bytes": "AP8="}')[1] == '"bytes"\n'


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_an_argument_may_come_from_a_file_of_utf_8(run, served, tmp_path, encoding):
    (path := tmp_path / "value.json").write_bytes('{\r\n"é": 1\r\n}\r\n'.encode(encoding))
    assert run("call", served, "echo", f"x=@{path}")[1] == '[[], {"x": {"é": 1}}]\n'


def test_values_that_json_lacks_come_as_strict_json(served):
    with subprocess.Popen([*TRPC, "call", served, "odd_values"], stdout=subprocess.PIPE) as call:
        assert strict_json(call.stdout.read()) == {
            name: expected for name, (_, expected) in ODD_VALUES.items()
        }


def test_metadata_reaches_the_handler(run, served):
    assert run("call", served, "metadata", "--metadata", "user=a=1")[1] == '{"user": "a=1"}\n'


def test_a_stream_is_json_lines_and_its_items_come_before_its_error(run, served):
    assert run("call", served, "count", "2") == (0, '{"i": 0}\n{"i": 1}\n', "")
    error = "trpc: 'count' raised RuntimeError: ran dry\n"
    assert run("call", served, "count", "1", "true") == (1, '{"i": 0}\n', error)


def test_input_lines_are_answered_as_they_come_and_need_not_end(served, processes):
    call = processes.start(*TRPC, "call", served, "double", "-", "most=3", stderr=subprocess.PIPE)
    for number in (1, 2, 3):
        print(number, file=call.stdin, flush=True)
        assert call.stdout.readline() == f"{2 * number}\n"
    assert (call.wait(), call.stderr.read()) == (0, "")


@pytest.mark.parametrize(
    ("data", "status", "output"),
    [
        (b"1\r\n\r\n2", 0, b"2\n4\n"),
        ("1\n".encode("utf-16"), 1, b"trpc: line 1 of standard input is not UTF-8"),
        (b"\xef\xbb\xbf1\noops\n", 1, b"trpc: line 2 of standard input is not JSON"),
    ],
)
def test_input_lines_are_read_as_utf_8_and_a_bad_one_is_named(served, data, status, output):
    call = subprocess.run([*TRPC, "call", served, "double", "-"], input=data, capture_output=True)
    assert call.returncode == status
    assert (call.stderr if status else call.stdout).startswith(output)


def test_a_closed_pipe_ends_the_call_quietly_and_closes_the_generator(run, served, processes):
    call = processes.start(*TRPC, "call", served, "endless", stderr=subprocess.PIPE)
    assert call.stdout.readline()
    call.stdout.close()
    assert (call.wait(), call.stderr.read()) == (128 + signal.SIGPIPE, "")
    assert run("call", served, "wait_closed")[0] == 0


def test_ctrl_c_ends_a_call_quietly(served, processes):
    call = processes.start(*TRPC, "call", served, "hold", stderr=subprocess.PIPE)
    assert call.stdout.readline() == '"held"\n'
    call.send_signal(signal.SIGINT)
    assert (call.wait(), call.stderr.read()) == (128 + signal.SIGINT, "")


def test_describe_shows_signatures_docstrings_and_running_calls(run, served):
    with trpc.RPCClient(served) as client, client.hold().remote_streaming() as held:
        next(held)
        status, text, _ = run("describe", served)
        description = strict_json(run("describe", served, "--json")[1])
        with_stacks = run("describe", served, "--stacks")[1]
    assert status == 0
    assert ", in hold\n" in with_stacks.partition(" s  running  hold\n")[2]
    assert "  count(n: int, then_fail: bool = False)  [stream]\n" in text
    assert "  echo(*args, **kwargs)\n      Give the arguments back.\n\n      Both kinds.\n" in text
    assert text.endswith(" s  running  hold\n")
    assert description["calls"][-1]["method"] == "hold"
    assert description["calls"][-1]["seconds"] > 0


def test_text_from_a_peer_cannot_drive_the_terminal(run, served):
    _, result, _ = run("call", served, "hostile")
    assert json.loads(result) == HOSTILE
    for text in (
        result,
        run("describe", served)[1],
        run("describe", served, "--json")[1],
        run("call", served, "fail", json.dumps(HOSTILE), "--traceback")[2],
    ):
        assert "title" in text
        assert "é" in text
        assert_harmless(text)


def test_output_is_still_json_where_the_terminal_is_not_unicode(served):
    environment = os.environ | {"PYTHONIOENCODING": "ascii"}
    output = subprocess.check_output([*TRPC, "call", served, "echo", "é😀"], env=environment)
    assert json.loads(output) == [["é😀"], {}]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("call {served} ecko", "did you mean 'echo'?"),
        ("call {served} fail key", "'fail' raised KeyError: 'key'"),
        ('call {served} fail "two\\nlines"', "RuntimeError: two lines"),
        ("call {served} kind", "missing 1 required positional argument"),
        ("call {served} echo [1,", "'[1,' is not JSON"),
        ("call {served} echo a=1 a=2", "a= is given twice"),
        ("call {served} echo - -", "only one argument"),
        ("call {served} echo @{folder}/absent", "No such file"),
        ('call {served} echo {{"$bytes":"?"}}', "base64"),
        ("call {served} hold --timeout 0", "timed out"),
        ("call {served} echo --key-file {folder}/absent", "No such file"),
        ("describe 127.0.0.1:1", "is not an address"),
        ("describe {unused} --connect-timeout 0", "{unused}"),
        ("serve absent:Service --bind {unused}", "cannot import absent:Service"),
        ("serve json:Absent --bind {unused}", "no attribute 'Absent'"),
        ("serve app/main.py --bind {unused}", "is not MODULE:OBJECT"),
        ("serve json --bind inproc://name", "no other process can reach"),
        ("serve json --bind {unused} --num-workers 0", "num_workers must be"),
        ("serve json:loads --bind {unused}", "missing 1 required"),
        ("serve json --bind {served}", "in use"),
    ],
)
def test_a_failure_is_one_line_and_a_status_of_1(
    run, served, tmp_path, make_address, words, message
):
    places = {"served": served, "folder": tmp_path, "unused": make_address("unix")}
    status, output, error = run(*(word.format(**places) for word in words.split()))
    assert (status, output, error.count("\n")) == (1, "", 1)
    assert error.startswith("trpc: ")
    assert message.format(**places) in error


def test_closed_output_is_harmless_and_closed_input_is_named(run, served, monkeypatch):
    with monkeypatch.context() as closed:
        closed.setattr(sys, "stdin", None)
        closed.setattr(sys, "stdout", None)
        assert run("call", served, "echo") == (0, "", "")
        assert "standard input, which is closed" in run("call", served, "double", "-")[2]


def test_traceback_shows_the_remote_frames(run, served):
    assert "in fail\n" in run("call", served, "fail", "key", "--traceback")[2]


KINDS_OF_SERVICE = """
import contextlib

def ping():
    return "pong"

class Model:
    ping = staticmethod(ping)

    def __call__(self):
        raise AssertionError("an instance is no factory")

model = Model()

@contextlib.asynccontextmanager
async def managed():
    try:
        yield model
    finally:
        print("tidied")
"""


@pytest.mark.parametrize("target", ["app", "app:model", "app:managed"])
def test_serve_takes_a_module_an_instance_or_a_factory(run, serve, target):
    server = serve(KINDS_OF_SERVICE, target)
    assert run("call", server.address, "ping")[1] == '"pong"\n'
    server.terminate()
    assert server.communicate() == ("tidied\n" if "managed" in target else "", "")
    assert server.returncode == 0


WAITS_FOR_INPUT = """
import sys

def work():
    yield "begun"
    yield sys.stdin.readline()

async def ping():
    pass
"""


def test_sigterm_refuses_new_calls_and_lets_running_ones_finish(serve, backend):
    server = serve(WAITS_FOR_INPUT, "app", "--backend", backend)
    with trpc.RPCClient(server.address) as client, client.work().remote_streaming() as work:
        assert next(work) == "begun"
        server.terminate()
        with contextlib.suppress(trpc.RPCCancelled):
            while True:  # a signal is not ordered with calls
                client.ping().remote()
        print("finished", file=server.stdin, flush=True)
        assert list(work) == ["finished\n"]
    assert (server.wait(), server.stderr.read()) == (0, "")


def test_ctrl_c_stops_a_server_quietly_and_leaves_no_socket(processes, make_address, backend):
    address = make_address("unix")
    words = ("serve", "json", "--bind", address, "--backend", backend)
    server = processes.start(*TRPC, *words, stderr=subprocess.PIPE)
    assert server.stdout.readline() == f"{address}\n"
    server.send_signal(signal.SIGINT)
    assert (server.wait(), server.stderr.read()) == (128 + signal.SIGINT, "")
    assert not os.path.exists(address.removeprefix("unix://"))


GIVES_UP = """
import trpc

async def give_up():
    trpc.current_call().server.fail(RuntimeError("the device is gone"))
"""


def test_a_server_that_fails_says_why_and_exits_with_1(run, serve):
    server = serve(GIVES_UP, "app")
    assert "the device is gone" in run("call", server.address, "give_up")[2]
    assert server.wait() == 1
    assert server.stderr.read() == "trpc: the server failed: RuntimeError: the device is gone\n"


GUARDED = """
async def fail(message):
    raise RuntimeError(message)

class Guard:
    async def __call__(self, request, proceed):
        if request.metadata.get("user") != "admin":
            raise PermissionError("admins only")
        return await proceed()
"""


def test_middleware_guards_a_server_whose_log_cannot_drive_the_terminal(run, serve):
    server = serve(GUARDED, "app", "--middleware", "app:Guard", "--allow-remote-shutdown")
    assert "admins only" in run("describe", server.address)[2]
    assert "oops" in run("call", server.address, "fail", "oops", "--metadata=user=admin")[2]
    with trpc.RPCClient(server.address) as client:
        client.fail(HOSTILE).remote(need_response=False, metadata={"user": "admin"})
        while "title" not in (line := server.stderr.readline()):
            assert line
        client["trpc.shutdown"]().remote(metadata={"user": "admin"})
    assert_harmless(line)
    assert server.wait() == 0


def test_the_key_comes_from_a_file_or_the_environment(run, serve, tmp_path, monkeypatch):
    (key_file := tmp_path / "key").write_bytes(b"\xef\xbb\xbfs3cret\r\n")
    address = serve(KINDS_OF_SERVICE, "app", "--key-file", "key").address
    status, _, error = run("call", address, "ping")
    assert status == 1
    assert "key" in error
    assert run("describe", address, "--key-file", str(key_file))[0] == 0
    monkeypatch.setenv("TRPC_KEY", "s3cret")
    assert run("call", address, "ping")[1] == '"pong"\n'
