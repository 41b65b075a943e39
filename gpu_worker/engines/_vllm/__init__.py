"""vLLM's `LLMEngine` behind the worker, on the worker's engine thread."""

from .engine import VllmEngine

__all__ = ["VllmEngine"]
