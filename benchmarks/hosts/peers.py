"""Other ways to send an array, or a dict of them, and to hear that it has arrived.

The bare ones are no RPC: they describe nothing, and receive into one buffer over and over.
"""

import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import zmq

from .harness import HOST, MIB, Announce, child

Send = Callable[[Any], object]

SIZE = 128 * MIB
_FRAMES_IN_FLIGHT = 8


def _arrays(value: Any) -> list[Any]:
    return list(value.values()) if isinstance(value, dict) else [value]


def _serve_socket(announce: Announce) -> None:
    memory = memoryview(bytearray(SIZE))
    with socket.create_server((HOST, 0)) as listener:
        announce(listener.getsockname()[1])
        peer = listener.accept()[0]
        while peer.recv_into(memory, SIZE, socket.MSG_WAITALL):
            peer.sendall(b".")


@contextmanager
def bare_socket(folder: Path) -> Iterator[Send]:
    def send(value: Any) -> None:
        for array in _arrays(value):
            peer.sendall(array)
        peer.recv(1)

    with child(_serve_socket) as port, socket.create_connection((HOST, port)) as peer:
        peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        yield send


def _serve_zmq(announce: Announce, secret: bytes | None) -> None:
    memory, filled = memoryview(bytearray(SIZE)), 0
    peer = zmq.Context().socket(zmq.DEALER)
    if secret is not None:
        peer.curve_server, peer.curve_secretkey = True, secret
    announce(peer.bind_to_random_port(f"tcp://{HOST}"))
    while True:
        filled = (filled + peer.recv_into(memory[filled:])) % SIZE
        peer.send(b".")


@contextmanager
def bare_zmq(folder: Path, *, has_curve: bool = False) -> Iterator[Send]:
    def send(value: Any) -> None:
        frames = [a[at : at + MIB] for a in _arrays(value) for at in range(0, len(a), MIB)]
        for number, frame in enumerate(frames):
            if number >= _FRAMES_IN_FLIGHT:
                peer.recv()
            peer.send(frame, copy=False)
        for _ in frames[:_FRAMES_IN_FLIGHT]:
            peer.recv()

    public, secret = zmq.curve_keypair()
    with child(_serve_zmq, secret if has_curve else None) as port:
        with zmq.Context() as context, context.socket(zmq.DEALER) as peer:
            peer.linger = 0
            if has_curve:
                peer.curve_serverkey = public
                peer.curve_publickey, peer.curve_secretkey = zmq.curve_keypair()
            peer.connect(f"tcp://{HOST}:{port}")
            yield send


def _drop(value: object) -> None:
    pass


def _join_torch(rank: int, folder: Path) -> Any:
    import torch.distributed.rpc

    rpc: Any = torch.distributed.rpc
    # Left to choose, it would use shared memory, which two hosts do not have.
    options = rpc.TensorPipeRpcBackendOptions(
        init_method=f"file://{folder}/torch", _transports=["uv"], _channels=["basic"]
    )
    rpc.init_rpc(f"rank{rank}", rank=rank, world_size=2, rpc_backend_options=options)
    return rpc


def _serve_torch(announce: Announce, folder: Path) -> None:
    announce(None)
    _join_torch(1, folder).shutdown()  # which waits for the other rank


@contextmanager
def torch_rpc(folder: Path) -> Iterator[Send]:
    import torch

    def send(value: Any) -> None:
        rpc.rpc_sync("rank1", _drop, (dict(enumerate(map(torch.from_numpy, _arrays(value)))),))

    with child(_serve_torch, folder):
        rpc = _join_torch(0, folder)
        yield send
        rpc.shutdown()


def _serve_flight(announce: Announce, folder: Path, scheme: str) -> None:
    from pyarrow import flight

    class Server(flight.FlightServerBase):  # type: ignore[misc]
        def do_put(self, context: Any, descriptor: Any, reader: Any, writer: Any) -> None:
            reader.read_all()

    pair = (folder / "cert.pem").read_bytes(), (folder / "key.pem").read_bytes()
    server = Server(f"{scheme}://{HOST}:0", tls_certificates=[pair] if "tls" in scheme else None)
    announce(server.port)
    server.serve()


@contextmanager
def arrow_flight(folder: Path, *, has_tls: bool = False) -> Iterator[Send]:
    import pyarrow
    from pyarrow import flight

    def send(value: Any) -> None:
        batches = [pyarrow.record_batch({"data": array}) for array in _arrays(value)]
        writer, _ = client.do_put(flight.FlightDescriptor.for_path("value"), batches[0].schema)
        with writer:
            for batch in batches:
                writer.write_batch(batch)

    scheme = "grpc+tls" if has_tls else "grpc"
    roots = (folder / "ca.pem").read_bytes() if has_tls else None
    with child(_serve_flight, folder, scheme) as port:
        with flight.connect(f"{scheme}://{HOST}:{port}", tls_root_certs=roots) as client:
            yield send
