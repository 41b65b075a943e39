import itertools
import tempfile
from contextlib import ExitStack

import pytest

from .certificates import Authority, default_certificate
from .processes import Processes

_numbers = itertools.count()


@pytest.fixture(scope="session")
def authority(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("authority"))


@pytest.fixture
def make_address(request):
    # Not tmp_path, which can be too long for a socket.
    with tempfile.TemporaryDirectory(prefix="trpc-") as folder, ExitStack() as stack:

        def make(scheme):
            if scheme == "tcp":
                return "tcp://127.0.0.1:0"
            if scheme == "tls":
                authority = request.getfixturevalue("authority")
                stack.enter_context(default_certificate(authority.file, authority.issue()))
                return "tls://127.0.0.1:0"
            if scheme == "inproc":
                return f"inproc://test-{next(_numbers)}"
            return f"{scheme}://{folder}/{next(_numbers)}.sock"

        yield make


@pytest.fixture(params=["unix", "ipc", "tcp", "tls", "inproc"])
def address(request, make_address):
    """A fresh address on each transport."""
    return make_address(request.param)


@pytest.fixture(params=["unix", "ipc", "tcp", "tls"])
def remote_address(request, make_address):
    """A fresh address on each transport that can reach another process."""
    return make_address(request.param)


@pytest.fixture
def processes():
    with Processes() as started:
        yield started
