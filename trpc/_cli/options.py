"""The options that several commands take, and the client that they describe."""

import argparse
import ssl
from typing import Any

from .._blocking import RPCClient
from .._transport import read_key, read_tls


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


def add_tls_arguments(parser: argparse.ArgumentParser, *, server: bool) -> None:
    add = parser.add_argument_group("for tls:// addresses").add_argument
    add("--tls-cert", metavar="FILE", help="this side's certificate, in PEM format")
    add("--tls-key", metavar="FILE", help="its private key (default: in the same file)")
    trust = (
        "require clients to have certificates from the authorities in this file"
        if server
        else "trust the authorities in this file (default: the system's)"
    )
    add("--tls-ca", metavar="FILE", help=trust)


def tls_context(args: argparse.Namespace, *, server: bool) -> ssl.SSLContext | None:
    return read_tls(args.tls_cert, args.tls_key, args.tls_ca, server=server)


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
    add_tls_arguments(parser, server=False)


def open_client(args: argparse.Namespace) -> RPCClient:
    key, tls = read_key(args.key_file), tls_context(args, server=False)
    return RPCClient(args.address, key, args.timeout, tls=tls, connect_timeout=args.connect_timeout)


def fetch_description(client: RPCClient, args: argparse.Namespace, **options: bool) -> Any:
    # With the metadata, since the server's middleware may ask for it here too.
    return client["trpc.describe"](**options).remote(metadata=dict(args.metadata))
