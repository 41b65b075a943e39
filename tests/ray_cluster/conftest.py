def pytest_ignore_collect(config):
    """These tests take a minute or two, so they run only when named: `pytest tests/ray_cluster`."""
    return None if any("ray_cluster" in argument for argument in config.args) else True
