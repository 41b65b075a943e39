"""The torch engine beside transformers, vLLM and llama.cpp."""
