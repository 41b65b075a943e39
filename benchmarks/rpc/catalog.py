"""What is measured: the subjects, and the workloads that each can run."""

from dataclasses import dataclass

COMMON = ("round-trip", "calls", "stream", "array")
LIFE_CYCLE = ("connect", "idle")
FAIRNESS = ("beside-stream", "beside-transfer")
# These report memory, so each run needs processes that have no freed memory to reuse.
GROWTH = ("payloads", "scale-calls", "scale-streams", "scale-clients")
# What workers really send, each with its heading. `real_loads.py` makes them.
LOADS = {
    "small-dict": "small dict",
    "ints": "4,096 ints",
    "dataclasses": "64 dataclasses",
    "tensor": "tensor of 384",
    "image": "array of 600 KB",
    "many-arrays": "300 arrays of 16 KB",
    "large-array": "array of 16 MB",
}
REAL_LOADS = tuple(f"load-{name}" for name in LOADS)
VALUES = (*REAL_LOADS, "dicts", "sizes")
WORKLOADS = (*COMMON, *VALUES, "def-handler", *LIFE_CYCLE, *FAIRNESS, *GROWTH, "idle-clients")

KIB, MIB, GIB = 2**10, 2**20, 2**30
PAYLOADS = {
    "1 KiB": KIB,
    "16 KiB": 16 * KIB,
    "256 KiB": 256 * KIB,
    "4 MiB": 4 * MIB,
    "64 MiB": 64 * MIB,
    "1 GiB": GIB,
}
SIZES = {
    **{f"{2**n} KiB": 2**n * KIB for n in range(10)},
    **{f"{2**n} MiB": 2**n * MIB for n in range(10)},
    "1 GiB": GIB,
}
MANY_DICTS = 300_000
# A connection admits 4,096 calls at once.
SCALES = {"calls": (400, 4000), "streams": (400, 4000), "clients": (100, 1000)}
IDLE_CLIENTS = 1000

# Ray reads some of these as it is imported.
RAY_ENVIRONMENT = (
    ("RAY_USAGE_STATS_ENABLED", "0"),
    # No other peer checks a token, and Ray would write its own into the home folder.
    ("RAY_AUTH_MODE", "disabled"),
    # On Linux too, this means one node on loopback, with no search for a route outwards.
    ("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0"),
)


@dataclass(frozen=True)
class Subject:
    name: str
    module: str
    # The complete benchmark runs the `usual` workloads; the `optional` ones run when named.
    usual: tuple[str, ...] = COMMON
    optional: tuple[str, ...] = ()
    packages: tuple[str, ...] = ()
    # None for a client that blocks.
    loop: str | None = None
    scheme: str = "unix"
    keyed: bool = False
    has_server: bool = True
    needs_own_network: bool = False
    environment: tuple[tuple[str, str], ...] = ()


def _trpc(scheme: str, loop: str, *extra: str, keyed: bool = False) -> Subject:
    return Subject(
        name=f"trpc-{scheme}-{loop}" + ("-key" if keyed else ""),
        module="trpc_async",
        usual=COMMON + extra,
        optional=WORKLOADS,
        packages=("uvloop",) if loop == "uvloop" else (),
        loop=loop,
        scheme=scheme,
        keyed=keyed,
    )


def _trpc_blocking(scheme: str) -> Subject:
    usual = (*COMMON, "def-handler")
    return Subject(f"trpc-{scheme}-blocking", "trpc_blocking", usual, ("connect",), scheme=scheme)


SUBJECTS = {
    subject.name: subject
    for subject in (
        _trpc("unix", "trio", *VALUES, *LIFE_CYCLE, *FAIRNESS),
        _trpc("unix", "asyncio", *VALUES, *LIFE_CYCLE, *FAIRNESS, *GROWTH, "idle-clients"),
        _trpc("unix", "uvloop"),
        _trpc_blocking("unix"),
        _trpc("ipc", "trio", *LIFE_CYCLE),
        _trpc("ipc", "asyncio", *LIFE_CYCLE),
        _trpc("ipc", "uvloop"),
        _trpc_blocking("ipc"),
        _trpc("tcp", "asyncio"),
        _trpc("tcp", "asyncio", keyed=True),
        Subject("grpc.aio", "grpc_aio", packages=("grpcio", "protobuf"), loop="asyncio"),
        Subject("zerorpc", "zerorpc", packages=("zerorpc",)),
        Subject("pyro5", "pyro5", packages=("Pyro5",)),
        Subject("rpyc", "rpyc", packages=("rpyc",)),
        Subject("rpyc-buffiter", "rpyc", ("stream",), packages=("rpyc",)),
        Subject(
            "ray",
            "ray",
            (*COMMON, *REAL_LOADS),
            packages=("ray",),
            has_server=False,
            needs_own_network=True,
            environment=RAY_ENVIRONMENT,
        ),
        Subject(
            "monarch",
            "monarch",
            REAL_LOADS,
            packages=("torchmonarch",),
            has_server=False,
            needs_own_network=True,
        ),
        Subject(
            "xoscar",
            "xoscar",
            REAL_LOADS,
            packages=("xoscar", "uvloop"),
            loop="uvloop",
            needs_own_network=True,
        ),
        Subject("pipe", "pipe", REAL_LOADS, has_server=False, needs_own_network=True),
        Subject("socket", "bare_socket"),
        Subject("memcpy", "memcpy", ("array",), has_server=False),
    )
}
# The pipe, the bare socket and memcpy are yardsticks, not libraries.
PEERS = ("grpc.aio", "zerorpc", "pyro5", "rpyc", "ray")
ACTOR_PEERS = ("ray", "monarch", "xoscar")
