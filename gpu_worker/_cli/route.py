"""Serve `generate` in front of several workers of one model, until SIGTERM."""

import argparse
import logging

import anyio

import trpc

from .._router.router import route
from .._worker.serving import serve_until_sigterm
from . import options
from .terminal import say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--bind", required=True, metavar="ADDRESS", help="where callers reach the router")
    add(
        "--worker",
        action="append",
        default=[],
        metavar="ADDRESS",
        help="a worker; repeat it for each, or call add_worker later",
    )
    add(
        "--cache-weight",
        type=options.positive_int,
        metavar="N",
        help="a cached block outweighs N blocks of a worker's other work "
        "(default: 8, and 1 for a prefix too hot for the workers that have it)",
    )
    add(
        "--connect-timeout",
        type=options.seconds,
        default=600.0,
        metavar="SECONDS",
        help="how long to wait for a worker that is still loading (default: %(default)g)",
    )
    options.add_key_option(parser)
    add("--insecure", action="store_true", help="serve beyond loopback without a key")
    options.add_grace_option(parser)
    options.add_updates_option(parser)


def run(args: argparse.Namespace) -> int:
    logger = logging.getLogger("gpu_worker")
    logger.addHandler(_Remarks())
    logger.setLevel(logging.INFO)
    anyio.run(_route, args, trpc.read_key(args.key_file))
    return 0


class _Remarks(logging.Handler):
    """The router's log quotes its workers, so it goes through `say`."""

    def emit(self, record: logging.LogRecord) -> None:
        say(record.getMessage())


async def _route(args: argparse.Namespace, key: bytes | None) -> None:
    async with route(
        args.worker,
        cache_weight=args.cache_weight,
        allow_updates=args.allow_updates,
        key=key,
        connect_timeout=args.connect_timeout,
    ) as router:
        async with trpc.serve(router, args.bind, key=key, insecure=args.insecure) as server:
            router._attach(server)
            await serve_until_sigterm(
                server,
                grace=args.grace,
                on_ready=lambda server: say(f"Routing at {server.address}"),
                on_drain=router._drain,
            )
