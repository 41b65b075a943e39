def pytest_ignore_collect(config):
    """These tests take a minute or two, so they run only when named: `pytest tests/torchrun`."""
    return None if any("torchrun" in argument for argument in config.args) else True
