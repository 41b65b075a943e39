"""What members inherit from their parent, and what they do not."""

import logging
import os
import sys

import pytest

import trpc


class Heir:
    def __init__(self, settings=None):
        self._settings = settings

    def heritage(self):
        level = logging.getLogger("app").getEffectiveLevel()
        return dict(os.environ), os.getcwd(), sys.path, sys.argv, self._settings, level

    def variables(self, names):
        return [os.environ.get(name) for name in names]

    def die(self):
        os._exit(1)


@pytest.mark.parametrize("env_is_a_function", [False, True])
def test_a_restarted_member_starts_as_the_first_did_whatever_the_parent_has_changed(
    env_is_a_function, monkeypatch, tmp_path, caplog
):
    settings, env = {"size": 1}, {"FLAVOUR": "mint"}
    given_env = (lambda index: env) if env_is_a_function else env
    with trpc.pool(Heir, 1, args=[settings], env=given_env) as pool:
        first = pool.heritage().remote()
        settings["size"], env["FLAVOUR"] = 2, "lime"
        monkeypatch.setenv("ADDED_LATER", "1")
        monkeypatch.setenv("OMP_NUM_THREADS", "77")
        monkeypatch.chdir(tmp_path)
        monkeypatch.syspath_prepend(tmp_path)
        monkeypatch.setattr(sys, "argv", ["changed"])
        caplog.set_level(logging.DEBUG, "app")
        with pytest.raises(trpc.RPCConnectionLost):
            pool.die().remote()
        assert pool.heritage().remote() == first


def test_ranks_inherit_nothing_of_a_torchrun_job_unless_env_gives_it(monkeypatch):
    names = ["TORCHELASTIC_USE_AGENT_STORE", "GROUP_RANK", "RANK", "TORCHELASTIC_RUN_ID"]
    for name in names:
        monkeypatch.setenv(name, "7")
    with trpc.group(Heir, 1, env={"TORCHELASTIC_RUN_ID": "mine"}) as ranks:
        assert ranks.variables(names).remote() == [[None, None, "0", "mine"]]
