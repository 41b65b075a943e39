"""The `trpc` command: serve an object, describe or check a server, or call one of its methods."""

import argparse
import os
import signal
import sys
import traceback
from collections.abc import Sequence

from . import call, describe, health, serve, terminal

_COMMANDS = {"serve": serve, "describe": describe, "call": call, "health": health}


def main(argv: Sequence[str] | None = None) -> int:
    args = _parse(list(sys.argv[1:] if argv is None else argv))
    terminal.guard_logging()
    try:
        args.run(args)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except terminal.ReaderLeft:
        # Or Python would complain of what is still in the buffer, as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except Exception as error:
        if args.traceback:
            terminal.remark("".join(traceback.format_exception(error)).rstrip())
        terminal.remark(f"trpc: {terminal.one_line(error)}")
        return 1
    return 0


def _parse(words: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="trpc", description="Serve, call or check a service.")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for name, module in _COMMANDS.items():
        own = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        own.set_defaults(run=module.run)
        module.add_arguments(own)
        own.add_argument(
            "--key-file", metavar="FILE", help="a file with the shared key (default: $TRPC_KEY)"
        )
        own.add_argument("--traceback", action="store_true", help="print an error's traceback too")
    # So that options may stand among a call's arguments, which argparse allows only without
    # subcommands, and only without `--`.
    if words and words[0] in _COMMANDS and "--" not in words:
        command: argparse.ArgumentParser = commands.choices[words[0]]
        return command.parse_intermixed_args(words[1:])
    return parser.parse_args(words)
