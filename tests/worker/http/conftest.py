import pytest

import trpc

from .servers import openai_client, serving_http


@pytest.fixture(scope="package")
def tiny_server(tiny_llama):
    options = ["--device", "cpu", "--max-batch", 8, "--kv-blocks", 16]
    with serving_http("serve", tiny_llama, *options) as process:
        yield process


@pytest.fixture
def client(tiny_server):
    with openai_client(tiny_server.url) as client:
        yield client


@pytest.fixture
def llm(tiny_server):
    with trpc.RPCClient(tiny_server.address) as llm:
        yield llm
