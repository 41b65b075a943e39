"""The project's targets for speed and growth, each judged as a ratio within one benchmark."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

from .catalog import ACTOR_PEERS, IDLE_CLIENTS, LOADS, PAYLOADS, PEERS, SCALES, SIZES, SUBJECTS
from .results import Results

# "In proportion" allows this much more than exact proportion, and "nothing" this much noise.
PROPORTION_SLACK = 1.5
NOISE = 1.1


@dataclass(frozen=True)
class Verdict:
    subject: str
    measure: str
    ratio: float
    bound: float
    at_least: bool

    @property
    def met(self) -> bool:
        return self.ratio >= self.bound if self.at_least else self.ratio <= self.bound


class _Judge:
    """Each method gives one verdict, or none if a figure that it needs was not measured."""

    def __init__(self, results: Results, subject: str) -> None:
        self._results = results
        self._subject = subject

    def _own(self, figure: str) -> float | None:
        return self._results.median(self._subject, figure)

    def _verdict(
        self, measure: str, top: float | None, bottom: float | None, bound: float, at_least: bool
    ) -> Iterator[Verdict]:
        if top is not None and bottom:
            yield Verdict(self._subject, measure, top / bottom, bound, at_least)

    def quicker(self, peer: str, times: float) -> Iterator[Verdict]:
        return self.sooner("round trip", (peer,), times)

    def more(self, figure: str, peers: tuple[str, ...], times: float) -> Iterator[Verdict]:
        rates = {peer: rate for peer in peers if (rate := self._results.median(peer, figure))}
        if rates:
            best = max(rates, key=rates.__getitem__)
            measure = f"{figure}: ours / {best}'s"
            if len(peers) > 1:
                measure += f" (best of {len(rates)} of {len(peers)} peers)"
            yield from self._verdict(measure, self._own(figure), rates[best], times, at_least=True)

    def sooner(self, figure: str, peers: tuple[str, ...], times: float) -> Iterator[Verdict]:
        theirs = {peer: time for peer in peers if (time := self._results.median(peer, figure))}
        if theirs:
            best = min(theirs, key=theirs.__getitem__)
            measure = f"{figure}: {best}'s / ours"
            if len(peers) > 1:
                measure += f" (best of {len(theirs)} of {len(peers)} peers)"
            yield from self._verdict(measure, theirs[best], self._own(figure), times, at_least=True)

    def under(self, figure: str, limit: float, label: str) -> Iterator[Verdict]:
        return self._verdict(f"{figure} / {label}", self._own(figure), limit, 1, at_least=False)

    def grows(self, measure: str, large: str, small: str, most: float) -> Iterator[Verdict]:
        return self._verdict(measure, self._own(large), self._own(small), most, at_least=False)


def _stream(judge: _Judge, times: float) -> Iterator[Verdict]:
    yield from judge.more("items/s", PEERS, times)
    # buffiter holds items back until a batch is full, so it could not carry tokens as they come.
    # It is still RPyC's advice for a tight loop, and is judged on a line of its own.
    yield from judge.more("items/s", ("rpyc-buffiter",), times)


def _speed(results: Results) -> Iterator[Verdict]:
    for loop, times in (("trio", 3), ("asyncio", 4)):
        judge = _Judge(results, f"trpc-unix-{loop}")
        yield from judge.quicker("grpc.aio", times)
        yield from judge.more("calls/s", PEERS, 1.25)
        yield from _stream(judge, 8)
        yield from judge.more("bytes/s", ("ray",), 3)
        yield from judge.more("bytes/s", ("memcpy",), 0.25)
        yield from judge.under("beside stream p99", 0.010, "10 ms")
        yield from judge.under("beside transfer p99", 0.010, "10 ms")
    judge = _Judge(results, "trpc-unix-blocking")
    yield from judge.quicker("rpyc", 1)
    yield from judge.quicker("pyro5", 1)
    for loop in ("trio", "asyncio"):
        judge = _Judge(results, f"trpc-ipc-{loop}")
        yield from judge.quicker("grpc.aio", 1)
        yield from judge.more("calls/s", ("grpc.aio",), 3)
        yield from _stream(judge, 3)
        yield from judge.more("bytes/s", ("grpc.aio",), 1)


def _values(judge: _Judge) -> Iterator[Verdict]:
    for heading in LOADS.values():
        yield from judge.sooner(heading, ACTOR_PEERS, 1.25)
    for name in ("tensor", "image", "many-arrays", "large-array"):
        yield from judge.sooner(LOADS[name], ("pipe",), 1)
    for name in ("ints", "dataclasses"):
        yield from judge.sooner(LOADS[name], ("pipe",), 0.5)
    yield from judge.grows("many dicts: ours / cbor2's", "many dicts", "many dicts in cbor2", 3)
    steps = [
        verdict
        for size, twice in pairwise(SIZES)
        for verdict in judge.grows(
            f"the worst step in size: {size} / {twice}",
            f"array of {size}",
            f"array of {twice}",
            1.1,
        )
    ]
    if steps:
        yield max(steps, key=lambda verdict: verdict.ratio)


def _cost(judge: _Judge) -> Iterator[Verdict]:
    yield from judge.under("first answer", 0.020, "20 ms")
    yield from judge.under("idle CPU", 0.001, "0.1% of a core")
    steps = [("64 MiB", "1 GiB", PAYLOADS["1 GiB"] / PAYLOADS["64 MiB"])]
    steps += [(f"{few} {of}", f"{many} {of}", many / few) for of, (few, many) in SCALES.items()]
    for small, large, factor in steps:
        for cost in ("time", "memory"):
            measure, most = f"{cost}: {large} / {small}", factor * PROPORTION_SLACK
            yield from judge.grows(measure, f"{large} {cost}", f"{small} {cost}", most)
    measure = f"round trip: among {IDLE_CLIENTS} idle clients / alone"
    yield from judge.grows(measure, "round trip among idle", "round trip alone", NOISE)


def verdicts(results: Results) -> list[Verdict]:
    found = list(_speed(results))
    for loop in ("trio", "asyncio"):
        found += _values(_Judge(results, f"trpc-unix-{loop}"))
    for subject in results.samples:
        found += _cost(_Judge(results, subject))
    return sorted(found, key=lambda verdict: list(SUBJECTS).index(verdict.subject))
