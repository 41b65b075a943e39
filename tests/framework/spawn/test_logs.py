"""A child's records reach its parent, and its own set-up of `logging` works as in a script."""

import logging
import logging.config
import sys

import pytest

import trpc


class Talker:
    def __init__(self, set_up=None, path=None):
        if set_up is not None:
            set_up(path)

    def talk(self):
        log = logging.getLogger("app.part")
        log.debug("debug")
        log.info("info")
        log.warning("warning")

    def talk_to_root(self):
        logging.warning("to the root")


def by_basic_config(path):
    logging.basicConfig(filename=path, level=logging.INFO, format="%(message)s")


def by_dict_config(path):
    handlers = {"file": {"class": "logging.FileHandler", "filename": path}}
    root = {"handlers": ["file"], "level": "INFO"}
    logging.config.dictConfig({"version": 1, "handlers": handlers, "root": root})


def unless_there_are_handlers(path):
    if not (root := logging.getLogger()).hasHandlers():
        root.addHandler(logging.FileHandler(path))
        root.setLevel(logging.INFO)


def to_stderr(path):
    logging.basicConfig(format="child: %(message)s")


@pytest.mark.parametrize("set_up", [by_basic_config, by_dict_config, unless_there_are_handlers])
@pytest.mark.parametrize(
    ("level", "forwarded"), [("DEBUG", ["debug", "info", "warning"]), ("ERROR", [])]
)
def test_each_side_gets_the_records_that_its_own_set_up_asks_for(
    set_up, level, forwarded, tmp_path, caplog
):
    caplog.set_level(level, "app")
    caplog.handler.setLevel(0)
    path = tmp_path / "log"
    with trpc.spawn(Talker, args=[set_up, str(path)], forward_logs=True, name="it") as talker:
        talker.talk().remote()
    assert path.read_text().split() == ["info", "warning"]
    assert caplog.messages == [f"[it] {message}" for message in forwarded]


def test_a_child_with_no_set_up_prints_nothing_itself(caplog, capfd):
    caplog.set_level("ERROR", "app")
    caplog.handler.setLevel(0)
    with trpc.spawn(Talker, forward_logs=True, name="it") as talker:
        talker.talk_to_root().remote()
        talker.talk().remote()
    assert caplog.messages == ["[it] to the root"]
    assert capfd.readouterr().err == ""


def test_a_record_that_the_child_prints_is_forwarded_but_not_printed_again(
    caplog, capfd, monkeypatch
):
    monkeypatch.setattr(logging.getLogger("app"), "handlers", [logging.StreamHandler(sys.stderr)])
    with trpc.spawn(Talker, args=[to_stderr], forward_logs=True, name="it") as talker:
        talker.talk().remote()
    assert caplog.messages == ["[it] warning"]
    assert capfd.readouterr().err == "child: warning\n"
