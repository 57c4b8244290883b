"""Calling the command in this process."""

import json

import pytest
from click.testing import CliRunner

from tenure.cli import main

TENANT = "t-" + "a" * 32
OTHER = "t-" + "b" * 32


def tenure(*arguments, code=0, stdin=None):
    result = CliRunner().invoke(main, list(map(str, arguments)), stdin, catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result


def failure(*arguments, code=1, stdin=None):
    """The one line that a failing call prints."""
    result = tenure(*arguments, code=code, stdin=stdin)
    assert result.stdout == ""
    [line] = result.stderr.splitlines()
    assert line.startswith("tenure: ")
    return line


def sql(text, *options):
    return tenure("sql", "acme", TENANT, text, *options).stdout


def parse(text):
    """As strictly as other languages do: Python also takes Infinity and NaN."""
    return json.loads(text, parse_constant=pytest.fail)


def seats():
    return [row["seat"] for row in parse(sql("select seat from booking", "--json"))]


def status(*arguments):
    return parse(tenure("status", *arguments, "--json").stdout)
