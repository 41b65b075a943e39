"""List a server's methods, and the calls that it is running now."""

import argparse
import textwrap
from collections.abc import Iterator
from typing import Any

from . import terminal
from .json_values import to_json
from .options import add_client_arguments, fetch_description, open_client


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_client_arguments(parser)
    parser.add_argument("--stacks", action="store_true", help="show where each call is")
    parser.add_argument("--json", action="store_true", help="print the description as JSON")


def run(args: argparse.Namespace) -> None:
    with open_client(args) as client:
        description = fetch_description(client, args, **{"stacks": True} if args.stacks else {})
    if args.json:
        terminal.write_json(to_json(description))
    else:
        terminal.write_text("\n".join(_lines(description)))


def _lines(description: dict[str, Any]) -> Iterator[str]:
    yield f"Methods at {description['address']}: {len(description['methods'])}"
    for method in description["methods"]:
        kind = "".join(f"  [{name}]" for name in ("stream", "session") if method[name])
        yield f"\n  {method['name']}{method['signature']}{kind}"
        if method["doc"]:
            yield textwrap.indent(method["doc"], " " * 6)
    yield f"\nCalls now: {description['call_count']}"
    for call in description["calls"]:
        yield f"  {call['seconds']:8.1f} s  {call['state']:7}  {call['method']}"
        if call.get("stack"):
            yield textwrap.indent(call["stack"].rstrip(), " " * 12)
    if unlisted := description["call_count"] - len(description["calls"]):
        yield f"  and {unlisted} more"
