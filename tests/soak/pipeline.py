"""Records through a pipeline of two pools, with a bad record and a killed member.

python -m tests.soak.pipeline [--records N] [--backend trio]
"""

import argparse
import logging
import os
import signal
import sys

import anyio
import psutil

import trpc

LIMIT = 64
PADDING = "x" * 1000
# A leak of one small object for each of a million records is well past this.
MOST_GROWTH = 16 << 20


class Parser:
    def parse(self, line):
        number, padding = line.split()
        return {"number": int(number), "padding": padding}


class Scorer:
    def score(self, record):
        return record | {"score": record["number"] * 2}


async def run_pipeline(count):
    """Returns what went wrong."""
    bad, fatal, warm = count // 3, count // 2, count // 10
    problems = []
    read = taken = 0

    def lines():
        nonlocal read
        for number in range(count):
            read += 1
            yield f"{'bad' if number == bad else number} {PADDING}"

    async with (
        trpc.pool(Parser, 2, idempotent=["parse"]) as parser,
        trpc.pool(Scorer, 2, idempotent=["score"]) as scorer,
    ):

        async def score(record):
            return record if isinstance(record, Exception) else await scorer.score(record)

        async with (
            trpc.map(parser.parse, lines(), limit=LIMIT, return_exceptions=True) as records,
            trpc.map(score, records, limit=LIMIT) as scores,
        ):
            async for scored in scores:
                expected = {"number": taken, "padding": PADDING, "score": taken * 2}
                if not (isinstance(scored, ValueError) if taken == bad else scored == expected):
                    return [f"result {taken} is {scored!r:.200}"]
                if taken == warm:
                    memory_when_warm = psutil.Process().memory_info().rss
                if taken == fatal:
                    for pool in (parser, scorer):
                        os.kill(trpc.members(pool)[0].pid, signal.SIGKILL)
                taken += 1
                if read - taken > 2 * LIMIT:
                    return [f"{read} records were read for {taken} results"]
            growth = psutil.Process().memory_info().rss - memory_when_warm
    if taken != count:
        problems.append(f"{taken} of {count} records came out")
    if growth > MOST_GROWTH:
        problems.append(f"memory grew by {growth >> 20} MiB")
    return problems


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--records", type=int, default=1_000_000)
    parser.add_argument("--backend", choices=["asyncio", "trio"], default="asyncio")
    args = parser.parse_args()
    logging.basicConfig(level=logging.ERROR)  # each kill is a warning
    problems = anyio.run(run_pipeline, args.records, backend=args.backend)
    print(*problems or ["no problems"], sep="\n")
    sys.exit(bool(problems))


if __name__ == "__main__":
    main()
