def pytest_ignore_collect(config):
    """These tests need their own packages and network namespace: `./nox -s dynamo`."""
    return None if any("tests/dynamo" in argument for argument in config.args) else True
