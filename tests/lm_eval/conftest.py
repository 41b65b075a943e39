def pytest_ignore_collect(config):
    """These tests need their own packages and network namespace: `./nox -s lm-eval`."""
    return None if any("tests/lm_eval" in argument for argument in config.args) else True
