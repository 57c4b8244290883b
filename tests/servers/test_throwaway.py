"""A missing server must never look like a pass in CI."""

import pytest

from tests.servers.throwaway import Server, running


class Absent(Server):
    program = "tenure-no-such-server"


@pytest.mark.parametrize(("ci", "outcome"), [("", "Skipped"), ("true", "Failed")])
def test_a_missing_program_skips_with_its_name_but_fails_in_ci(monkeypatch, ci, outcome):
    monkeypatch.setenv("CI", ci)

    outcomes = pytest.skip.Exception, pytest.fail.Exception
    with pytest.raises(outcomes, match=Absent.program) as caught, running(Absent):
        pass

    assert caught.typename == outcome
