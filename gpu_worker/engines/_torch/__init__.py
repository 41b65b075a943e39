"""The torch engine: transformers' model definitions under our scheduler, cache and attention."""

from .engine import TorchEngine

__all__ = ["TorchEngine"]
