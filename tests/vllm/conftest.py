def pytest_ignore_collect(config):
    """These tests need vLLM and a network namespace for it, which `./nox -s vllm` provides."""
    return None if any("tests/vllm" in argument for argument in config.args) else True
