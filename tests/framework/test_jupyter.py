"""A real Jupyter kernel, whose cells are separate tasks on a loop that is already running."""

import os
import signal
import subprocess
import sys
import tempfile
import textwrap

import pytest
from jupyter_client import BlockingKernelClient, write_connection_file

from .processes import ROOT, Processes

SERVICE = """
import asyncio, dataclasses, threading, trpc

@trpc.register
@dataclasses.dataclass
class Sum:
    value: int

class Counter:
    def __init__(self):
        self.closed = threading.Event()

    async def add(self, a, b):
        return Sum(a + b)

    async def up_to(self, n):
        try:
            for i in range(n):
                yield i
        finally:
            self.closed.set()

    async def hang(self):
        try:
            yield
            await asyncio.Event().wait()
        finally:
            self.closed.set()

counter = Counter()
"""


class Notebook:
    def __init__(self, client, process):
        self.client = client
        self.process = process

    def execute(self, cell, on_output=lambda: None):
        """The kernel's reply, and the cell's value as text."""
        values = []

        def see(message):
            content = message["content"]
            if message["msg_type"] == "execute_result":
                values.append(content["data"]["text/plain"])
            elif message["msg_type"] == "stream":
                assert content["name"] == "stdout", content["text"]
                on_output()

        reply = self.client.execute_interactive(
            textwrap.dedent(cell), output_hook=see, stop_on_error=False, allow_stdin=False
        )
        return reply["content"], "".join(values)

    def __call__(self, cell):
        reply, value = self.execute(cell)
        assert reply["status"] == "ok", "\n".join(reply["traceback"])
        return value


@pytest.fixture(scope="module")
def kernel():
    with tempfile.TemporaryDirectory(prefix="trpc-") as folder, Processes() as processes:
        file, _ = write_connection_file(
            f"{folder}/kernel.json", transport="ipc", ip=f"{folder}/kernel", key=b"test"
        )
        process = processes.start(
            *(sys.executable, "-m", "ipykernel_launcher", "-f", file),
            env=os.environ | {"IPYTHONDIR": folder},
            stderr=subprocess.STDOUT,
        )
        client = BlockingKernelClient(connection_file=file)
        client.load_connection_file()
        client.start_channels(hb=False)
        try:
            client.wait_for_ready(timeout=120)
            yield Notebook(client, process)
        finally:
            client.stop_channels()


@pytest.fixture
def cell(kernel):
    kernel(SERVICE)  # run again for each test, as a notebook's cells are
    yield kernel
    assert kernel("[t.name for t in threading.enumerate() if 'trpc' in t.name]") == "[]"


def test_the_blocking_api_and_top_level_await_share_a_client_across_cells(cell):
    cell("server = trpc.RPCServer(counter); server.bind('tcp://127.0.0.1:0'); server.start()")
    cell("client = trpc.RPCClient(server.address)")
    assert cell("asyncio.get_running_loop() and client.add(1, 2).remote()") == "Sum(value=3)"
    assert cell("await client.add(2, 2)") == "Sum(value=4)"
    cell("future = client.add(2, 3).remote_future()")
    assert cell("future.result()") == "Sum(value=5)"
    cell("items = client.up_to(10**9).remote_streaming()")
    assert cell("next(items)") == "0"
    assert cell("await anext(items)") == "1"
    assert cell("items.close(); counter.closed.wait()") == "True"
    cell("client.close(); server.shutdown()")


def test_a_notebook_explores_a_client_and_is_told_of_a_missing_verb(cell):
    cell("block = trpc.testing.joined(counter); client = block.__enter__()")
    assert cell("'up_to' in dir(client)") == "True"
    assert "(a, b)" in cell("get_ipython().object_inspect('client.add')['definition']")
    assert cell("call = client.add(1, 2); call") == "<trpc call of 'add'>"
    assert cell("await call") == "Sum(value=3)"
    assert ".remote()" in cell("(last := trpc.connection(client).describe())")
    assert cell("'methods' in last.remote()") == "True"
    reply, _ = cell.execute("trpc.connection(client).shutdown_server(); pass")
    assert reply["ename"] == "TypeError"
    cell("block.__exit__(None, None, None)")


def test_async_blocks_are_entered_in_one_cell_and_left_in_another(cell):
    cell("import contextlib; blocks = contextlib.AsyncExitStack()")
    cell("server = await blocks.enter_async_context(trpc.serve(counter, 'tcp://127.0.0.1:0'))")
    cell("client = await blocks.enter_async_context(trpc.connect(server.address))")
    assert cell("await client.add(1, 2)") == "Sum(value=3)"
    cell("items = client.up_to(10**9).remote_streaming()")
    assert [cell("await anext(items)") for _ in range(2)] == ["0", "1"]
    cell("await blocks.aclose()")
    assert cell("trpc.connection(client).state, counter.closed.is_set()") == "('closed', True)"


def test_a_child_process_lives_from_one_cell_to_another(cell):
    cell("child = trpc.spawn('collections:Counter', args=(['a', 'b', 'a'],))")
    cell("client = await child.__aenter__()")
    assert cell("await client.most_common(1)") == "[('a', 2)]"
    cell("await child.__aexit__(None, None, None)")
    assert cell("import os; os.path.exists(f'/proc/{child.pid}')") == "False"


def test_the_stop_button_cancels_the_handler_and_keeps_the_client(cell):
    cell("server = trpc.RPCServer(counter); server.bind('tcp://127.0.0.1:0'); server.start()")
    cell("client = trpc.RPCClient(server.address)")
    reply, _ = cell.execute(
        """
        with client.hang().remote_streaming() as items:
            for _ in items:
                print("waiting", end="", flush=True)
        """,
        on_output=lambda: cell.process.send_signal(signal.SIGINT),
    )
    assert reply["ename"] == "KeyboardInterrupt"
    assert cell("counter.closed.wait(), client.add(1, 1).remote()") == "(True, Sum(value=2))"
    cell("client.close(); server.shutdown()")


def test_the_notebook_example_runs_cell_by_cell(cell):
    source = (ROOT / "examples" / "notebook.py").read_text()
    for part in source.split("\n# %%")[1:]:
        cell(f"#{part}")
    assert cell("[future.result() for future in futures]") == "[0.5, 1.0, 1.5]"
