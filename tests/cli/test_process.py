"""What only a real process shows: its pipes, its signals and its exit."""

import os
import signal
import subprocess
import sys
import time
from subprocess import PIPE

import pytest

from tests.cli.calls import TENANT, seats, status

pytestmark = [pytest.mark.realtime, pytest.mark.usefixtures("shop")]

TENURE = [sys.executable, "-m", "tenure"]
NUMBERS = "with recursive n(i) as (select 1 union all select i + 1 from n)"


@pytest.mark.parametrize("rows", [1, 50_000])
def test_a_closed_output_is_one_line(rows):
    reader, writer = os.pipe()
    os.close(reader)
    query = f"{NUMBERS} select i from n limit {rows}"

    done = subprocess.run([*TENURE, "sql", "acme", TENANT, query], stdout=writer, stderr=PIPE)
    os.close(writer)

    assert (done.returncode, done.stderr) == (1, b"tenure: the output was closed before its end\n")


def test_ctrl_c_stops_a_query_rolls_back_and_frees_the_lease():
    script = f"delete from booking; {NUMBERS} select count(*) from n"
    with subprocess.Popen(
        [*TENURE, "sql", "acme", TENANT, script],
        stderr=PIPE,
        # A test run in the background inherits an ignored SIGINT.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as command:
        try:
            while status()[0]["watermark"]["epoch"] == 1 and command.poll() is None:
                time.sleep(0.01)
            time.sleep(0.2)
            command.send_signal(signal.SIGINT)
            _, said = command.communicate(timeout=10)
        finally:
            command.kill()

    assert command.returncode == 1
    [line] = said.splitlines()
    assert line.startswith(b"tenure: interrupted")
    assert seats() == ["12A"]


@pytest.mark.spec("CLI-1")
def test_import_from_standard_input():
    script = b"create table booking as select '1F' seat"

    subprocess.run([*TENURE, "import", "acme", TENANT, "-", "--replace"], input=script, check=True)

    assert seats() == ["1F"]


def test_a_terminal_that_knows_only_ascii(monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")

    printed = subprocess.check_output([*TENURE, "sql", "acme", TENANT, "select char(235) a"])

    assert printed.splitlines()[-1] == rb"\xeb"


@pytest.mark.spec("FILE-2")
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_signal_ends_the_command_only_once_its_local_copies_are_gone(store, tmp_path, number):
    # The signal comes when the export is whole, but not yet in its place.
    program = f"""if True:
        import signal, tenure.cli, tenure.replica.workdir as workdir
        signal.signal({number:d}, signal.SIG_DFL)
        workdir.sync = lambda _: signal.raise_signal({number:d})
        tenure.cli.main()"""

    done = subprocess.run([sys.executable, "-c", program, "export", "acme", TENANT, "out.db"])

    assert done.returncode == -number
    assert (os.listdir(tmp_path), os.listdir(store / "work")) == (["data"], [])


@pytest.mark.spec("FILE-2")
def test_sigterm_stops_an_endless_query_of_a_copy(store):
    program = """if True:
        import signal, tenure.cli, tenure.cli.sql as sql
        def execute(*arguments, real=sql._execute):
            signal.signal(signal.SIGALRM, lambda *_: signal.raise_signal(signal.SIGTERM))
            signal.setitimer(signal.ITIMER_REAL, 0.1)
            real(*arguments)
        sql._execute = execute
        tenure.cli.main()"""
    call = "sql", "acme", TENANT, f"{NUMBERS} select count(*) from n", "--read-only"

    done = subprocess.run([sys.executable, "-c", program, *call], timeout=20)

    assert (done.returncode, os.listdir(store / "work")) == (-signal.SIGTERM, [])
