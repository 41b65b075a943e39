"""Workers, routers and their clients over tls://."""

import pytest

import gpu_worker

from ..framework.certificates import Authority
from .processes import SCRIPTED, last_word_of, run, serving, started

ADDRESS = "tls://127.0.0.1:0"


def test_a_prompt_passes_a_router_and_a_worker_that_both_require_certificates(tmp_path):
    authority = Authority(tmp_path)
    trust = ["--tls-ca", authority.file]
    flags = ["--tls-cert", authority.issue(), *trust]
    with serving(*SCRIPTED, *flags, bind=ADDRESS) as worker, serving(*SCRIPTED) as plain:
        workers = ["--worker", worker.address, "--worker", plain.address]
        with started("route", "--bind", ADDRESS, *workers, *flags) as router:
            address = last_word_of(router.stderr, "Routing ")
            top = run("top", address, "--count", 1, *flags).stdout
            assert worker.address in top
            assert plain.address in top
            assert "down" not in top
            plain.terminate()
            plain.wait()
            prompt = ["generate", "hi", "--chat", "--connect", address]
            assert run(*prompt, *flags).stdout.strip() == "chat:hi"
            assert "has no certificate" in run(*prompt, *trust).stderr


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        (["--bind", ADDRESS], "needs --tls-cert"),
        (["--http", "127.0.0.1:0", "--tls-cert", "unused.pem"], "only for tls:// addresses"),
    ],
)
def test_tls_options_that_cannot_work_are_refused_before_the_load(arguments, problem):
    done = run("serve", "--engine", "tests.worker.scripted_engine:endless_load", *arguments)
    assert done.returncode == 2
    assert problem in done.stderr


def test_launch_refuses_a_context():
    with pytest.raises(TypeError, match="cannot send its child a TLS context"):
        gpu_worker.launch(tls=object())
