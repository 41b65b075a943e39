"""A pool that follows a name, with the system's own resolver."""

import subprocess
import sys

import pytest

import trpc

from ..faults.namespaces import with_own_resolver
from . import changing_name


@pytest.fixture
def play(processes, tmp_path, backend):
    def run(scenario):
        command = [sys.executable, "-m", changing_name.__name__, scenario.__name__, backend]
        process = processes.start(*with_own_resolver(tmp_path, *command), stderr=subprocess.PIPE)
        errors = process.communicate()[1]
        assert process.returncode == 0, errors

    return run


def test_a_pool_follows_a_name_with_no_failed_call_and_no_lookup_on_its_loop(play):
    play(changing_name.addresses_come_and_go)


def test_a_failed_lookup_neither_empties_a_pool_nor_fails_its_start(play):
    play(changing_name.a_lookup_fails)


def test_the_last_ready_member_stays_until_another_is_ready(play):
    play(changing_name.a_server_is_listed_before_it_listens)


def test_each_member_is_verified_against_the_name_and_not_its_number(play):
    play(changing_name.certificates_name_the_name)


def test_resolve_every_needs_addresses_and_a_time():
    with pytest.raises(TypeError, match="for a pool of addresses"):
        trpc.pool(dict, 1, resolve_every=1)
    for seconds in (0, -1, "1"):
        with pytest.raises(ValueError, match="resolve_every must be"):
            trpc.pool(["tcp://localhost:5555"], resolve_every=seconds)
