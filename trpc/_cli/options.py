"""The options that several commands take, and the client that they describe."""

import argparse
from typing import Any

from .._blocking import RPCClient
from .._transport import read_key


def seconds(text: str) -> float:
    value = float(text)
    if not value >= 0:
        raise ValueError(text)  # argparse words the message
    return value


def _entry(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not (name and equals):
        raise argparse.ArgumentTypeError(f"write NAME=TEXT, not {text!r}")
    return name, value


def add_client_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("address", metavar="ADDRESS", help="such as tcp://127.0.0.1:5555")
    parser.add_argument(
        "--timeout",
        type=seconds,
        metavar="SECONDS",
        help="the longest wait for the result, or for each item (default: none)",
    )
    parser.add_argument(
        "--connect-timeout",
        type=seconds,
        default=5.0,
        metavar="SECONDS",
        help="the longest wait for the server to appear (default: %(default)g)",
    )
    parser.add_argument(
        "--metadata",
        type=_entry,
        action="append",
        default=[],
        metavar="NAME=TEXT",
        help="sent beside the call; may be repeated",
    )


def open_client(args: argparse.Namespace) -> RPCClient:
    key = read_key(args.key_file)
    return RPCClient(args.address, key, args.timeout, connect_timeout=args.connect_timeout)


def fetch_description(client: RPCClient, args: argparse.Namespace, **options: bool) -> Any:
    # With the metadata, since the server's middleware may ask for it here too.
    return client["trpc.describe"](**options).remote(metadata=dict(args.metadata))
