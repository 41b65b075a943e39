"""The caller. It trains, has the last rank misbehave, and reports in lines of JSON."""

import json
import sys

import torch

import trpc

from ..framework.certificates import client_context

TRUE_WEIGHTS = [2.0, -3.0]


def report(**fields):
    print(json.dumps(fields), flush=True)


def main(authority, certificate, action, *addresses):
    tls, size = client_context(authority, certificate), len(addresses)
    timeouts = {"connect_timeout": 150, "heartbeat_timeout": 3, "straggler_timeout": 5}
    torch.manual_seed(1)
    with trpc.group(addresses, tls=tls, **timeouts) as trainers:
        for inputs in torch.randn(40, size, 16, 2):
            targets = inputs @ torch.tensor(TRUE_WEIGHTS)[:, None]
            trainers.step(trpc.each(list(inputs)), trpc.each(list(targets))).remote()
        report(ranks=trainers.identify().remote(), weights=trainers.weights().remote())
        try:
            trainers.add_up(trpc.each(["add"] * (size - 1) + [action])).remote()
        except trpc.RPCError as error:
            report(is_lost=isinstance(error, trpc.RPCConnectionLost), message=str(error))


if __name__ == "__main__":
    main(*sys.argv[1:])
