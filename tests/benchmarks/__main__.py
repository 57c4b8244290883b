"""Run tenure and its peers side by side, and print the ratios as a Markdown table."""

import argparse
import tempfile
from pathlib import Path

import pytest

from tests.benchmarks import growth, history, litestream, many_tenants, plot, remote, transactions

BENCHMARKS = {
    benchmark.__name__: benchmark
    for benchmark in (
        many_tenants.open_tenants,  # first, while the heap has no free memory to hide its cost
        transactions.commit,
        transactions.read,
        transactions.iteration,
        transactions.parallel_reads,
        transactions.tenants,
        transactions.shared_flush,
        transactions.postgresql,
        transactions.one_tenant,
        remote.remote,
        remote.forwarding,
        remote.failover,
        remote.balance,
        litestream.opening,
        litestream.loss,
        history.long_history,
        history.handoff,
        history.archive,
        history.visits,
        growth.ledger_size,
        growth.known_tenants,
        growth.many_opens,
        growth.tiny_commits,
        many_tenants.requests,
    )
}


def number(value):
    return "" if value is None else f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def line(figure):
    missed = " **missed**" if figure.must is not None and not figure.meets(figure.must) else ""
    cells = number(figure.value), number(figure.p99), number(figure.must) + missed
    return f"| {figure.work} | {' | '.join(cells)} | {number(figure.aim)} | {figure.detail} |"


def main(arguments=None):
    parser = argparse.ArgumentParser(prog="python -m tests.benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"some of: {', '.join(BENCHMARKS)}")
    parser.add_argument("--scale", type=float, default=1, help="below 1, only to try it out")
    parser.add_argument("--plot", type=Path, help="write an SVG picture here")
    options = parser.parse_args(arguments)
    if unknown := set(options.names) - BENCHMARKS.keys():
        parser.error(f"no such benchmark: {', '.join(sorted(unknown))}")

    print("| Work | Result (p50) | p99 | Target | Aim | tenure / peer |\n|" + " --- |" * 6)
    figures = []
    for name in options.names or BENCHMARKS:
        with tempfile.TemporaryDirectory() as folder:
            try:
                for figure in BENCHMARKS[name](
                    Path(folder), lambda size: max(1, round(size * options.scale))
                ):
                    figures.append(figure)
                    print(line(figure), flush=True)
            except pytest.skip.Exception as reason:
                print(f"| {name}: not run, as {reason} | | | | | |")
    if options.plot:
        options.plot.write_text(plot.svg(figures))


if __name__ == "__main__":
    main()
