"""Listed survivors, tried many at once."""

from types import SimpleNamespace

from mutation.together import try_together
from mutation.verdict import RunResult, RunVerdict

CHECKS = [SimpleNamespace(nodeid=name) for name in ("first", "second")]


def verdicts(fails, group, **options):
    runs = []

    def run(mutants, checks):
        runs.append(mutants)
        failed = (
            RunResult(RunVerdict.FAILED, c.nodeid) for c in checks if fails(c.nodeid, mutants)
        )
        return next(failed, RunResult(RunVerdict.PASSED))

    results = try_together(run, CHECKS, group, **options)
    return {each: result[:2] for each, result in results}, len(runs)


def test_survivors_share_one_run():
    assert verdicts(lambda *_: False, [1, 2]) == ({1: ("passed", ""), 2: ("passed", "")}, 1)


def test_each_that_is_caught_is_named_with_its_own_test():
    found, _ = verdicts(lambda test, mutants: {"first": 3, "second": 1}[test] in mutants, [1, 2, 3])

    assert found == {1: ("failed", "second"), 2: ("passed", ""), 3: ("failed", "first")}


def test_a_failure_that_takes_two_mutants_catches_neither():
    found, _ = verdicts(lambda _, mutants: len(mutants) == 2, [1, 2])

    assert found == {1: ("passed", ""), 2: ("passed", "")}


def test_where_they_must_combine_it_is_an_error_even_behind_one_that_is_caught():
    found, _ = verdicts(lambda _, on: 3 in on or len(on) == 2, [1, 2, 3], must_combine=True)

    assert found == {1: ("error", "first"), 2: ("error", "first"), 3: ("failed", "first")}
