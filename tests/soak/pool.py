"""A pool of three under load, through kills, rolls and resizes.

python -m tests.soak.pool [--changes N] [--seed N] [--backend trio]

Each change waits until the pool is whole again. Members write each call's number to a file as they
begin it, so the ledger has the calls of members that were killed, too. Sessions
write there as they open and as they close.
"""

import argparse
import itertools
import logging
import os
import random
import signal
import sys
import tempfile
from collections import Counter, defaultdict
from contextlib import contextmanager, suppress
from pathlib import Path

import anyio
import psutil

import trpc

SIZE = 3
CALLERS = 12
# A call or a change that takes this long hangs.
HANG = 60


class Worker:
    def __init__(self, folder):
        self._ledger = os.open(f"{folder}/{os.getpid()}", os.O_WRONLY | os.O_CREAT | os.O_APPEND)

    async def once(self, number, seconds):
        os.write(self._ledger, b"%d ran\n" % number)
        await anyio.sleep(seconds)
        return number

    async def again(self, number, seconds):
        await anyio.sleep(seconds)
        return number

    def again_in_thread(self, number, seconds):
        return number

    async def items(self, number, seconds):
        yield await self.once(number, seconds)
        yield number

    @trpc.session
    async def session(self, number):
        with self._audited(number):
            yield {"again": self.again, "pid": os.getpid}

    @trpc.session
    def session_in_thread(self, number):
        with self._audited(number):
            yield {"again": self.again, "pid": os.getpid}

    @contextmanager
    def _audited(self, number):
        os.write(self._ledger, b"%d opened\n" % number)
        try:
            yield
        except trpc.RPCCancelled:
            os.write(self._ledger, b"%d undone\n" % number)
            raise
        os.write(self._ledger, b"%d committed\n" % number)


class Soak:
    def __init__(self, pool, seed):
        self.pool, self.members, self.random = pool, trpc.members(pool), random.Random(seed)
        self.numbers = itertools.count()
        self.counts = Counter()
        self.problems = []
        self.killed = []
        self.succeeded, self.said_not_run = set(), set()
        self.left_cleanly, self.committed = set(), set()

    async def keep_calling(self):
        for number in self.numbers:
            method = self.random.choice(["once", "again", "again_in_thread", "items"])
            call = self.pool[method](number, self.random.uniform(0, 0.1))
            try:
                with anyio.fail_after(HANG):
                    results = [item async for item in call] if method == "items" else [await call]
            except trpc.RPCError as error:
                self.counts["calls lost with a killed member"] += 1
                if method.startswith("again") or "SIGKILL" not in str(error):
                    self.problems.append(f"{method}({number}) failed: {error!r}")
                elif not error.may_have_run:
                    self.said_not_run.add(number)
            else:
                self.counts["calls answered"] += 1
                if results != [number] * (2 if method == "items" else 1):
                    self.problems.append(f"{method}({number}) gave {results}")
                if not method.startswith("again"):
                    self.succeeded.add(number)

    async def keep_opening_sessions(self):
        for number in self.numbers:
            patience = self.random.choice([HANG, HANG, self.random.uniform(0, 0.05)])
            try:
                with anyio.move_on_after(patience) as scope, suppress(ZeroDivisionError):
                    await self._use_session(number)
            except trpc.RPCError as error:
                self.counts["sessions lost with a killed member"] += 1
                if "SIGKILL" not in str(error):
                    self.problems.append(f"session {number} failed: {error!r}")
            if scope.cancelled_caught and patience == HANG:
                self.problems.append(f"session {number} hung")

    async def _use_session(self, number):
        async with self.pool[self.random.choice(["session", "session_in_thread"])](number) as state:
            pid = await state.pid()
            await state.again(number, self.random.uniform(0, 0.1))
            if await state.pid() != pid:
                self.problems.append(f"session {number} moved")
            if self.random.random() < 0.2:
                raise ZeroDivisionError
            self.left_cleanly.add(number)
        self.committed.add(number)
        self.counts["sessions committed"] += 1

    async def change(self):
        kind = self.random.choice(["kills", "kills", "kills", "rolls", "resizes", "resizes"])
        self.counts[kind] += 1
        with anyio.fail_after(HANG):
            if kind == "kills":
                self.killed.append(pid := self.random.choice(self.members).pid)
                os.kill(pid, signal.SIGKILL)
            elif kind == "rolls":
                await self.members.roll()
            else:
                is_usual = len(self.members) == SIZE
                await self.members.resize(self.random.choice([2, 4]) if is_usual else SIZE)
            await self.members.wait_until(self.is_whole)

    def is_whole(self):
        return all(m.state == "ready" and m.pid not in self.killed[-1:] for m in self.members)

    def audit(self, folder):
        ledgers = list(Path(folder).iterdir())
        self.counts["processes"] = len(ledgers)
        runs, sessions, were_killed = Counter(), defaultdict(list), set()
        for ledger in ledgers:
            for number, what in map(str.split, ledger.read_text().splitlines()):
                if what == "ran":
                    runs[int(number)] += 1
                    continue
                sessions[int(number)].append(what)
                if int(ledger.name) in self.killed:
                    were_killed.add(int(number))
        commits, undone, unclosed = (
            {number for number, steps in sessions.items() if steps == ["opened", *end]}
            for end in (["committed"], ["undone"], [])
        )
        children = {str(child.pid) for child in psutil.Process().children()}
        for problem, culprits in {
            "ran twice": [number for number, times in runs.items() if times > 1],
            "succeeded and never ran": self.succeeded - runs.keys(),
            "ran and was said not to have": self.said_not_run & runs.keys(),
            "not closed once": sessions.keys() - commits - undone - (unclosed & were_killed),
            "committed without a clean exit": commits - self.left_cleanly,
            "said to have committed, and did not": self.committed - commits,
            "processes left": children & {ledger.name for ledger in ledgers},
        }.items():
            if culprits:
                self.problems.append(f"{problem}: {culprits}")


async def soak(changes, seed):
    with tempfile.TemporaryDirectory() as folder:
        idempotent = ["again", "again_in_thread"]
        async with trpc.pool(Worker, SIZE, args=[folder], idempotent=idempotent) as pool:
            run = Soak(pool, seed)
            async with anyio.create_task_group() as tasks:
                for _ in range(CALLERS):
                    tasks.start_soon(run.keep_calling)
                for _ in range(CALLERS // 3):
                    tasks.start_soon(run.keep_opening_sessions)
                for _ in range(changes):
                    await run.change()
                tasks.cancel_scope.cancel()
        run.audit(folder)
    return run


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--changes", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=random.randrange(1 << 32))
    parser.add_argument("--backend", choices=["asyncio", "trio"], default="asyncio")
    args = parser.parse_args()
    logging.basicConfig(level=logging.ERROR)  # each kill is a warning
    print(f"seed {args.seed}", flush=True)
    run = anyio.run(soak, args.changes, args.seed, backend=args.backend)
    for name, count in sorted(run.counts.items()):
        print(f"{count:9,} {name}")
    print(*run.problems or ["no problems"], sep="\n")
    sys.exit(bool(run.problems))


if __name__ == "__main__":
    main()
