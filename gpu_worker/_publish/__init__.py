"""What a worker tells the world: load, blocks, vLLM's cache events and metrics."""
