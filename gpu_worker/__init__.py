"""A model engine behind trpc. Importing this registers its types, and loads no torch."""

from ._engine.access import on_engine, waker
from ._engine.protocol import Engine
from ._kv.hashes import block_hashes
from ._publish.blocks import BlockSink, publish_blocks
from ._publish.kv_events import serve_kv_events
from ._publish.load import Load, LoadSink, publish_load
from ._router.router import Router, route
from ._types import Delta, GenerationRequest, Response, SamplingParams
from ._types import register_wire_types as _register_wire_types
from ._worker.launch import launch
from ._worker.service import RpcWorker
from .engines._generator import GeneratorEngine

__all__ = [
    "BlockSink",
    "Delta",
    "Engine",
    "GenerationRequest",
    "GeneratorEngine",
    "Load",
    "LoadSink",
    "Response",
    "Router",
    "RpcWorker",
    "SamplingParams",
    "block_hashes",
    "launch",
    "on_engine",
    "publish_blocks",
    "publish_load",
    "route",
    "serve_kv_events",
    "waker",
]

_register_wire_types()
