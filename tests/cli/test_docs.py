import re
import subprocess
import sys
from pathlib import Path

import pytest

from tenure.cli import main
from tests.cli.calls import tenure

DOCS = Path(__file__).parents[2] / "docs"


def blocks(language):
    page = (DOCS / "commands.md").read_text()
    return re.findall(rf"^```{language}\n(.*?)^```", page, re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("verb", main.commands)
def test_every_verb_is_documented_with_its_options_and_an_example(verb):
    page = (DOCS / "commands.md").read_text()
    options = [name for parameter in main.commands[verb].params for name in parameter.opts]

    assert f"## `tenure {verb}`" in page
    assert [name for name in options if name.startswith("--") and name not in page] == []
    assert f"tenure {verb}" in tenure(verb, "--help").stdout.partition("Example")[2]


@pytest.mark.spec("CLI-3")
@pytest.mark.parametrize("verb", main.commands)
def test_no_verb_takes_a_key(verb):
    assert [each.name for each in main.commands[verb].params if "key" in each.name] == []


@pytest.mark.realtime
@pytest.mark.slow
def test_the_examples_run_and_print_what_the_page_shows():
    script = "".join(['tenure() { "$0" -m tenure "$@"; }\n', *blocks("sh")])

    done = subprocess.run(["sh", "-ec", script, sys.executable], capture_output=True, text=True)

    assert done.returncode == 0, done.stderr
    for shown in blocks("text"):
        assert shown in done.stdout
