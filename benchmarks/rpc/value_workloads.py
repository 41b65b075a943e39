"""Workloads that show what a value costs: real loads, a vast list, and arrays of every size."""

from functools import partial
from statistics import median
from time import perf_counter

import cbor2

from .catalog import LOADS, MANY_DICTS, MIB, SIZES
from .real_loads import MAKERS, is_same, many_dicts
from .speed_workloads import Figures, Setting, check, make_array, time_warm_array


async def real_load(name: str, setting: Setting) -> Figures:
    value = MAKERS[name]()
    async with setting.connect() as client:
        for seconds in (setting.seconds / 5, setting.seconds):  # the first is the warm-up
            times: list[float] = []
            end = perf_counter() + seconds
            while len(times) < 3 or perf_counter() < end:
                start = perf_counter()
                answer = await client.echo(value)
                times.append(perf_counter() - start)
            if not is_same(answer, value):
                raise AssertionError(f"the load {name!r} came back changed")
    return {LOADS[name]: median(times)}


async def dicts(setting: Setting) -> Figures:
    """One way, beside what cbor2 alone takes to encode and decode them."""
    value = many_dicts(MANY_DICTS)
    async with setting.connect() as client:
        await client.echo(None)
        start = perf_counter()
        last = await client.remote.last(value)
        ours = perf_counter() - start
    check(last, value[-1])
    start = perf_counter()
    cbor2.loads(cbor2.dumps(value))
    return {"many dicts": ours, "many dicts in cbor2": perf_counter() - start}


async def sizes(setting: Setting) -> Figures:
    """Neighbours are compared, so the small ones take many short turns, and share any drift."""
    times: dict[str, list[float]] = {label: [] for label in SIZES}
    async with setting.connect() as client:
        for turn in range(10):
            for label, size in SIZES.items():
                if size <= 4 * MIB or not turn:
                    array, seconds = make_array(size), setting.seconds / 50
                    times[label].append(await time_warm_array(client.echo, array, seconds, least=3))
    return {f"array of {label}": median(each) for label, each in times.items()}


BY_NAME = {
    **{f"load-{name}": partial(real_load, name) for name in LOADS},
    "dicts": dicts,
    "sizes": sizes,
}
