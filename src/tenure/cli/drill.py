"""`tenure drill`: its options, its progress and its output. `tenure.drill` does the work."""

import json
import os
import secrets
import signal
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path

import click

from tenure.cli import options
from tenure.cli.failures import Failure
from tenure.cli.output import ProgressLine, print_error, print_result
from tenure.drill.checker import DrillViolation, check
from tenure.drill.history import CallKind, CallOutcome, DrillHistory
from tenure.drill.report import Figures, count_changes_of_owner, draw, summarize
from tenure.drill.run import DrillPlan, run_drill

_SEEDS = 1_000_000
_EXAMPLES = 3


def _between(least: float, most: float) -> Callable[[click.Context, click.Parameter, float], float]:
    def checked(_context: click.Context, _option: click.Parameter, seconds: float) -> float:
        # click.FloatRange would let NaN through.
        if not least <= seconds <= most:
            raise click.BadParameter(f"it must be {least:g} to {most:g} seconds")
        return seconds

    return checked


def _writable(_context: click.Context, _option: click.Parameter, path: Path | None) -> Path | None:
    if path and not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
        raise click.BadParameter("its folder is missing or cannot be written")
    return path


@click.command()
@click.option(
    "--seconds",
    default=30.0,
    show_default=True,
    callback=_between(1, 3600),
    help="How long to go on starting faults.",
)
@click.option("--seed", type=int, help="Repeat the order of an earlier drill's faults.")
@click.option(
    "--ttl",
    default=1.0,
    show_default=True,
    callback=_between(0.2, 60),
    help="The replicas' term, in seconds. Raise it for distant stores.",
)
@click.option("--json", "as_json", is_flag=True, help="Print one object.")
@click.option(
    "--report",
    type=click.Path(dir_okay=False, writable=True, path_type=Path),
    callback=_writable,
    help="Draw a timeline of owners, epochs and faults, as SVG.",
)
@click.option(
    "--store",
    envvar="TENURE_STORE",
    show_envvar=True,
    metavar="FOLDER|URL",
    help="Where the leases are, if not in a temporary folder.",
)
@options.copies
@options.archive
def drill(
    seconds: float,
    seed: int | None,
    ttl: float,
    as_json: bool,
    report: Path | None,
    store: str | None,
    copies: str | None,
    archive: str | None,
) -> None:
    """Kill, freeze and cut off real replicas, and check that no write is lost.

    It starts replica processes of its own, under a throwaway organization and key, and forgets
    their tenants afterwards. It exits with 1 on a violation.

    \b
    Example:
      tenure drill --seconds 15 --report drill.svg
    """
    if archive is not None and store is None and copies is None:
        # The temporary store would claim the archive, and the real one would then be refused.
        raise click.UsageError("an archive serves one copy store; give its --store or --copies too")
    seed = secrets.randbelow(_SEEDS) if seed is None else seed
    plan = DrillPlan(
        store=store, copies=copies, archive=archive, seconds=seconds, seed=seed, ttl=ttl
    )
    with _sigterm_as_interrupt(), _DrillProgress(seconds) as observer:
        history = run_drill(plan, observer)
    violations = check(history)
    figures = summarize(history, violations, ttl)
    if as_json:
        found = [violation._asdict() for violation in violations]
        verdict = {"violations": found, "outage": history.outage}
        result = {"seed": seed, "ttl": ttl, **asdict(figures), **verdict}
        print_result(json.dumps(result, indent=2).splitlines())
    else:
        print_result([*_table(figures), *_verdict(violations)])
    if report:
        title = (
            f"tenure drill, seed {seed}: {figures.acknowledged:,} writes acknowledged,"
            f" {figures.lost:,} lost, {figures.takeovers:,} takeovers,"
            f" {len(violations):,} violations"
        )
        report.write_text(draw(history, violations, ttl, title), encoding="utf-8")
    if violations:
        raise Failure(f"a guarantee was violated; --seed {seed} repeats the order of the faults")
    if history.outage:
        raise Failure(f"{history.outage}; if the machine or the stores are slow, raise --ttl")
    if not history.faults:
        raise Failure("nothing was tested, as only one replica started; is the machine overloaded?")


@contextmanager
def _sigterm_as_interrupt() -> Iterator[None]:
    """Treat SIGTERM as Ctrl-C, so that the drill cleans up after either (DRILL-8)."""
    earlier = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    except KeyboardInterrupt:
        raise Failure("interrupted; the drill's history was not checked") from None
    finally:
        signal.signal(signal.SIGTERM, earlier)


class _DrillProgress(ProgressLine):
    """Shows a running drill's counts and notes on stderr."""

    def __init__(self, seconds: float) -> None:
        super().__init__(first_due_s=0, terminal_interval_s=1)
        self._seconds = seconds

    def note(self, text: str) -> None:
        self.clear()
        print_error(text)

    def progress(self, elapsed_s: float, history: DrillHistory) -> None:
        if elapsed_s < self.due_s:
            return
        acknowledged = len(history.select(CallOutcome.ACKNOWLEDGED, CallKind.WRITE))
        takeovers, _ = count_changes_of_owner(history)
        line = (
            f"{elapsed_s:.0f} of {self._seconds:g} s: {acknowledged:,} acknowledged,"
            f" {len(history.faults):,} faults, {takeovers:,} takeovers"
        )
        # Counting takes longer as the history grows, and holds up the clients meanwhile.
        self.update(line, elapsed_s, min_interval_s=elapsed_s / 100)


def _table(figures: Figures) -> Iterator[str]:
    rows = [
        ("acknowledged", figures.acknowledged, f"writes, beside {figures.reads:,} reads"),
        ("remote", figures.remote, "of those writes went through a replica that was not the owner"),
        ("lost", figures.lost, ""),
        ("unknown", figures.unknown, f"of which {figures.unknown_kept:,} survived"),
        ("refused", figures.refused, ""),
        ("faults", sum(figures.faults.values()), f"of {len(figures.faults)} kinds"),
        ("takeovers", figures.takeovers, ""),
        ("handoffs", figures.handoffs, ""),
        ("stalls", figures.stalls, ""),
        ("packs", figures.packs, f"of which {figures.packs_read:,} were read back"),
    ]
    if times := figures.failover:
        spread = f"median {times.median_s:.2f} s, slowest {times.max_s:.2f} s"
        rows += [
            ("failovers", times.count, f"from a kill to the next write: {spread}"),
            ("on time", times.on_time, "within ttl + 10% + the restore"),
        ]
    for name, count, note in rows:
        yield f"{name:<12} {count:>7,}  {note}".rstrip()


def _verdict(violations: Sequence[DrillViolation]) -> Iterator[str]:
    if not violations:
        yield "no violation"
    for breach, count in Counter(violation.breach for violation in violations).items():
        yield f"VIOLATION, {breach}: {count:,}"
        for each in [each for each in violations if each.breach is breach][:_EXAMPLES]:
            yield f"  tenant {each.tenant}: {each.text}" if each.tenant else f"  {each.text}"
