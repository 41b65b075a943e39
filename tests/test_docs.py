"""Every ```python block of the README and the manual runs, as a script of its own."""

import dataclasses
import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import trpc
from trpc._limits import GIB, MIB
from trpc._options import ClientSettings, ServerSettings

from .framework.processes import Processes

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
# A ```text block that follows at once is what the script prints.
BLOCK = re.compile(
    r"^( *)```python\n(?P<source>.*?)^\1```\n(?:\n\1```text\n(?P<output>.*?)^\1```$)?",
    re.MULTILINE | re.DOTALL,
)
API = (ROOT / "docs" / "reference" / "api.md").read_text()


def blocks():
    for page in PAGES:
        for number, block in enumerate(BLOCK.finditer(page.read_text()), 1):
            source = textwrap.dedent(block["source"])
            needs_extra = re.search(r"\b(gpu_worker|import torch)\b", source)
            yield pytest.param(
                source,
                block["output"] and textwrap.dedent(block["output"]),
                id=f"{page.relative_to(ROOT)}-{number}",
                marks=[pytest.mark.worker] if needs_extra else [],
            )


@pytest.mark.parametrize(("source", "expected"), list(blocks()))
def test_an_example_runs_and_prints_what_its_page_says(source, expected, tmp_path):
    script = tmp_path / "example.py"
    script.write_text(source)
    is_test_file = re.search(r"^(async )?def test_", source, re.MULTILINE)
    runner = ["-m", "pytest", "-q", "-o", "trio_mode=true"] if is_test_file else []
    with Processes() as processes:
        process = processes.start(
            *(sys.executable, "-W", "error", *runner, script),
            cwd=tmp_path,
            env=os.environ
            | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_PLUGINS": "pytest_trio.plugin"},
            stderr=subprocess.PIPE,
        )
        output, errors = process.communicate()
    assert process.returncode == 0, output + errors
    assert "Traceback" not in errors
    if expected is not None:
        assert output == expected


def test_the_reference_has_every_public_name():
    names = trpc.__all__ + trpc.testing.__all__
    assert [name for name in names if not re.search(rf"`[\w.@]*\b{name}\b", API)] == []


@pytest.mark.parametrize("side", [ServerSettings, ClientSettings])
def test_the_reference_has_every_option_with_its_default(side):
    defaults = dataclasses.asdict(side.parse({}))
    defaults |= defaults.pop("limits")
    del defaults["admitted"]
    table = API.partition("\n## Options\n")[2].partition("\n## ")[0]
    listed = dict(re.findall(r"^\| `(\w+)` \| `?(.*?)`? \|", table, re.MULTILINE))
    for name, default in defaults.items():
        text = f"{default:g}" if isinstance(default, float) else repr(default)
        for unit, size in (("MiB", MIB), ("GiB", GIB)):
            if isinstance(default, int) and default >= size:
                text = f"{default // size} {unit}"
        assert listed.get(name) == text, name
