"""The examples of pools and groups, with a real model, a real web server and real collectives."""

import http.client
import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

import trpc

from ..faults.watching import PATIENCE, all_end
from ..test_examples import output_of

pytestmark = pytest.mark.worker


def test_data_parallel_training_learns_the_weights():
    assert output_of("data_parallel.py")[-1] == "learned [2.0, -3.0, 0.5]"


def send(port, path, body=None):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=PATIENCE)
    headers = {"Content-Type": "application/json"}
    connection.request("POST" if body else "GET", path, body and json.dumps(body), headers)
    return connection


def ask(port, path, body=None):
    with closing(send(port, path, body)) as connection:
        return json.load(connection.getresponse())


def test_the_web_app_embeds_survives_a_kill_and_cancels_for_a_caller_that_hangs_up(processes):
    command = [sys.executable, "-m", "uvicorn", "examples.embedding_app:app", "--port", "0"]
    app = processes.start(*command, stderr=subprocess.PIPE)
    line = next(line for line in app.stderr if "running on" in line)
    port = int(line.partition("127.0.0.1:")[2].split()[0])
    members = ask(port, "/members")

    # A member that is stopped answers nothing, so only a cancellation can end this request.
    for member in members:
        os.kill(member["pid"], signal.SIGSTOP)
    with closing(send(port, "/embed", {"text": "never mind"})):
        ask(port, "/members")
    assert any("the caller hung up" in line for line in app.stderr)
    os.kill(members[0]["pid"], signal.SIGKILL)
    os.kill(members[1]["pid"], signal.SIGCONT)

    texts = ["What drove the first trains?", "Early locomotives ran on steam.", "The cat slept."]
    with ThreadPoolExecutor() as threads:
        answers = threads.map(lambda text: ask(port, "/embed", {"text": text})["embedding"], texts)
    question, related, unrelated = answers
    assert dot(question, related) > 0.5 > dot(question, unrelated)
    with trpc.RPCClient(members[1]["address"]) as member:
        assert dot(member.embed(texts[0]).remote(), question) == pytest.approx(1, abs=1e-4)
    with all_end(app.pid, members[1]["pid"]):
        app.terminate()


def dot(a, b):
    return sum(x * y for x, y in zip(a, b, strict=True))
