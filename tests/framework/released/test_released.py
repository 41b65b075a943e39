"""The released client against the present server, and the reverse."""

import contextlib
import os
import sys

import anyio
import pytest

from trpc._codec import Encoder, tags
from trpc._limits import Limits

from ...release import NoHistory, unpack_release
from . import peer


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    try:
        return unpack_release(tmp_path_factory.mktemp("release"))
    except NoHistory as reason:
        pytest.skip(str(reason))


@pytest.fixture
def start_released(release, processes):
    def start(*arguments):
        env = os.environ | {"PYTHONPATH": str(release)}
        process = processes.start(sys.executable, peer.__file__, *arguments, env=env)
        assert process.stdout.readline().startswith(str(release))
        return process

    return start


@pytest.fixture
def addresses(make_address):
    """Each transport that reaches another process, with a key and without."""
    return [make_address(scheme) + key for scheme in ("unix", "ipc", "tcp") for key in ("", "#key")]


def test_the_conversation_has_every_later_tag():
    pytest.importorskip("torch")  # which also brings its values into the tests below
    values = [*peer.LISTS, *peer.later_values()]
    parcel = Encoder(Limits(), provisional=True).encode(values, "the values")
    assert parcel.features == tags.FEATURE_OF.keys()


async def test_the_present_client_talks_to_a_released_server(backend, start_released, addresses):
    server = start_released("serve", *addresses)
    for _ in addresses:
        await peer.converse(server.stdout.readline().strip())


async def test_a_released_client_talks_to_the_present_server(backend, start_released, addresses):
    async with contextlib.AsyncExitStack() as servers:
        served = [await servers.enter_async_context(peer.serving(each)) for each in addresses]
        client = start_released("call", *served)
        assert await anyio.to_thread.run_sync(client.wait) == 0
