"""Fuzz for a set time: python -m tests.fuzz --seconds N. It exits non-zero at its first find."""

import argparse
import random
import sys
import time
from pathlib import Path

import atheris
import cbor2

from .trees import mutate

with atheris.instrument_imports(include=["trpc"], enable_loader_override=False):
    import trpc._codec.arrays  # noqa: F401 (trpc itself imports it only on demand)

    from .seeds import dictionary, seeds
    from .targets import TARGETS, feed

_MOST_BYTES = 4096
_MOST_CPU_SECONDS = 0.25


def _cpu_seconds(data):
    start = time.thread_time()
    feed(data)
    return time.thread_time() - start


def _mutator(donors):
    def mutate_input(data, max_size, seed):
        dice = random.Random(seed)
        target, steps = cbor2.loads(data) if data else ("values", [])
        for _ in range(dice.choice([1, 1, 1, 2, 4])):
            mutate(steps, dice, _mutate_bytes, donors[dice.choice([target, target, "values"])])
        mutated = cbor2.dumps([target, steps])
        return mutated if len(mutated) <= max_size else data

    return mutate_input


def _mutate_bytes(data):
    return atheris.Mutate(data, len(data) + 16)


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__)
    parser.add_argument("--seconds", type=int, default=60)
    parser.add_argument("--target", choices=TARGETS, help="only this one")
    parser.add_argument("--memory", type=int, default=1536, help="the cap, in MiB")
    parser.add_argument("--folder", type=Path, default=Path("build/fuzz"), help="corpus and finds")
    parser.add_argument("--replay", type=Path, help="run one find, and print it")
    args = parser.parse_args()
    if args.replay:
        print(cbor2.loads(args.replay.read_bytes()), flush=True)
        print(repr(feed(args.replay.read_bytes())))
        return
    corpus = args.folder / (args.target or "all")
    corpus.mkdir(parents=True, exist_ok=True)
    (args.folder / "dictionary").write_text(dictionary())
    donors = {target: [] for target in TARGETS}
    for number, (target, steps) in enumerate(seeds()):
        donors[target].append(steps)
        if args.target in (None, target):
            (corpus / f"seed-{number}").write_bytes(cbor2.dumps([target, steps]))
    options = {
        "max_total_time": args.seconds,
        "rss_limit_mb": args.memory,
        "timeout": 10,
        "max_len": _MOST_BYTES,
        "dict": args.folder / "dictionary",
        "artifact_prefix": f"{args.folder}/",
        "print_final_stats": 1,
    }
    flags = [f"-{name}={value}" for name, value in options.items()]

    def test_one(data):
        # A second try tells a stall from an import or a collection of garbage.
        is_quick = any(_cpu_seconds(data) < _MOST_CPU_SECONDS for _ in range(2))
        assert is_quick, "a small input has stalled its receiver"

    atheris.Setup([sys.argv[0], *flags, str(corpus)], test_one, custom_mutator=_mutator(donors))
    atheris.Fuzz()


if __name__ == "__main__":
    main()
