"""Serve an object's methods until SIGTERM or Ctrl-C."""

import argparse
import os
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, get_args

from .._options import ServerSettings
from .._program import serve_until_stopped
from .._runtime import Backend, run_loop
from .._server import Server
from .._server.server import open_bind_problem
from .._spawn import names
from .._transport import Address, check_settings, read_key
from . import terminal
from .factory_arguments import parse_keywords, refuse_misplaced_text
from .options import add_tls_arguments, seconds, tls_context


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("service", metavar="MODULE:OBJECT", help="an instance, a class, a factory, or a module")
    add("--bind", required=True, metavar="ADDRESS", help="such as tcp://127.0.0.1:5555")
    add(
        "--rank-ports",
        action="store_true",
        help="add $LOCAL_RANK, or else $SLURM_LOCALID, to the port",
    )
    add(
        "--arg",
        action="append",
        default=[],
        metavar="NAME=JSON",
        help="a keyword argument for the class or factory; may be repeated",
    )
    add("--backend", choices=get_args(Backend), default="asyncio", help="default: %(default)s")
    add(
        "--grace",
        type=seconds,
        default=30.0,
        metavar="SECONDS",
        help="how long running calls may go on after SIGTERM (default: %(default)g)",
    )
    add(
        "--num-workers",
        type=int,
        metavar="N",
        help=f"threads for plain methods (default: {ServerSettings.num_workers})",
    )
    add("--one-thread", action="store_true", help="run the factory and plain methods on one thread")
    add(
        "--middleware",
        action="append",
        default=[],
        metavar="MODULE:OBJECT",
        help="a middleware, or its class; may be repeated, outermost first",
    )
    add("--allow-remote-shutdown", action="store_true", help="let a client stop the server")
    add("--insecure", action="store_true", help="serve other hosts without a key")
    add_tls_arguments(parser, server=True)


def run(args: argparse.Namespace) -> None:
    options = {
        "key": read_key(args.key_file),
        "num_workers": _count_workers(args),
        "tls": tls_context(args, server=True),
        "allow_remote_shutdown": args.allow_remote_shutdown,
        "insecure": args.insecure,
    }
    # First, since the service may take minutes to load.
    address = Address.parse(args.bind)
    if args.rank_ports:
        address = _add_local_rank(address)
    _check_address(address, ServerSettings.parse(options))
    keywords = parse_keywords(args.arg)
    # An installed command, unlike `python -m`, does not look in the working directory.
    sys.path.insert(0, os.getcwd())
    factory = _as_factory(_load(names.resolve, args.service), keywords)
    options["middleware"] = [_load(names.resolve_middleware, name) for name in args.middleware]
    serving = partial(
        serve_until_stopped,
        factory,
        str(address),
        options,
        args.grace,
        _announce,
        one_thread=args.one_thread,
    )
    if (error := run_loop(args.backend, serving)) is not None:
        raise ValueError(f"the server failed: {terminal.one_line(error)}") from error


def _count_workers(args: argparse.Namespace) -> int:
    given: int | None = args.num_workers
    if not args.one_thread:
        return ServerSettings.num_workers if given is None else given
    if given not in (None, 1):
        raise ValueError("--one-thread leaves no room for --num-workers; give one or the other")
    return 1


def _add_local_rank(address: Address) -> Address:
    if not address.port:
        raise ValueError(f"--rank-ports needs a first port to count from, and {address} has none")
    # torchrun's first: under srun, all of a host's ranks inherit their torchrun's SLURM_LOCALID.
    name = next(filter(os.environ.get, ("LOCAL_RANK", "SLURM_LOCALID")), None)
    if name is None:
        raise ValueError(
            "--rank-ports needs LOCAL_RANK or SLURM_LOCALID, and neither is set; start the "
            "command with torchrun or srun"
        )
    rank, highest = os.environ[name], 65535 - address.port
    if not (rank.isdecimal() and int(rank) <= highest):
        raise ValueError(f"--rank-ports needs a {name} from 0 to {highest}, not {rank!r}")
    return replace(address, port=address.port + int(rank))


def _check_address(address: Address, settings: ServerSettings) -> None:
    if address.scheme in ("inproc", "memory"):
        raise ValueError(f"no other process can reach {address}; use unix://, ipc:// or tcp://")
    if address.scheme == "tls" and settings.tls is None:
        raise ValueError(f"{address} needs a certificate; give --tls-cert")
    check_settings(address, settings.transport, is_server=True)
    if open_bind_problem(address.look_up()[0], settings):
        certificates = "--tls-ca, " if address.scheme == "tls" else ""
        raise ValueError(
            f"{address} is open to other hosts and has no key; give {certificates}--key-file or "
            "TRPC_KEY, bind 127.0.0.1, or pass --insecure"
        )


def _load(resolve: Callable[[str], Any], name: str) -> Any:
    module = name.partition(":")[0]
    if module.endswith(".py") or "/" in module or not module or module.startswith("."):
        raise ValueError(f"{name!r} is not MODULE:OBJECT; for app/main.py write app.main:Service")
    try:
        return resolve(name)
    except Exception as error:
        raise ValueError(f"cannot import {name}: {terminal.one_line(error)}") from error


def _as_factory(target: Any, keywords: dict[str, Any]) -> Callable[[], Any]:
    # Not callable(): an instance with __call__, such as a model, is a service itself.
    if names.is_code(target) or isinstance(target, partial):
        refuse_misplaced_text(target, keywords)
        return partial(target, **keywords)
    if keywords:
        raise ValueError(f"--arg is for a class or a factory, not for a {type(target).__name__}")
    return lambda: target


async def _announce(server: Server) -> None:
    terminal.write_text(server.address)
