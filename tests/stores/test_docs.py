"""The examples in docs/stores.md run."""

import re
from pathlib import Path

import pytest

PAGE = Path(__file__).parents[2] / "docs" / "stores.md"


@pytest.mark.realtime
def test_the_examples_run_and_print_what_the_page_shows(capsys):
    def blocks(language):
        return re.findall(rf"^```{language}\n(.*?)^```", PAGE.read_text(), re.DOTALL | re.MULTILINE)

    for example in blocks("python"):
        exec(example, {})

    assert capsys.readouterr().out == "".join(blocks("text")) != ""
