"""Fail if a server is absent or draining, or if cancelled calls hold all of its threads."""

import argparse
from functools import partial

import anyio

from .._client import Channel, client_block
from .._options import ClientSettings
from .._runtime import run_loop
from .._transport import Address, read_key
from . import terminal
from .options import add_tls_arguments, seconds, tls_context


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("address", metavar="ADDRESS", help="such as tcp://127.0.0.1:5555")
    parser.add_argument(
        "--timeout",
        type=seconds,
        default=5.0,
        metavar="SECONDS",
        help="the longest wait for a server that listens and is silent (default: %(default)g)",
    )
    add_tls_arguments(parser, server=False)


def run(args: argparse.Namespace) -> None:
    address = Address.parse(args.address)
    key, tls = read_key(args.key_file), tls_context(args, server=False)
    settings = ClientSettings.parse({"key": key, "tls": tls})
    if problem := run_loop("asyncio", partial(_check, address, settings, args.timeout)):
        raise ValueError(problem)
    terminal.write_text("healthy")


async def _check(address: Address, settings: ClientSettings, timeout: float) -> str | None:
    async with client_block(address, settings) as client:
        channel = client._caller.destination
        assert isinstance(channel, Channel)
        with anyio.move_on_after(timeout):
            return await _find_problem(channel)
    return f"the server at {address} did not answer within {timeout:g} s"


async def _find_problem(channel: Channel) -> str | None:
    """It makes no call, which would need room on the server, and would pass its middleware."""
    wait_until = partial(channel.changed.wait_for, runtime=channel.runtime)
    await wait_until(lambda: channel.has_dialled and not channel.is_greeting())
    if (end := channel.end) is None:
        return channel.why_not_ready()
    end.wire.watch_threads()
    await wait_until(channel.ping())  # the count of held threads comes before this answer
    if channel.make_error is None and end.wire.is_stuck():
        return f"every thread of {channel.address} is held by a call that was cancelled"
    return channel.why_not_ready()
