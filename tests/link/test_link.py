"""One end of a link on a scripted stream, and the listener's greeting, in virtual time."""

import errno

import pytest

from models.world import VirtualRuntime, World
from tenure import UsageError
from tenure.lease.rules import LeaseRecord
from tenure.link import listener as listening
from tenure.link.dialer import Dialer
from tenure.link.frames import VERSION, Frame, encode
from tenure.link.link import GREETING_S, TICK_S, Link
from tenure.link.listener import HANDSHAKE_GRACE_S, LinkListener
from tenure.link.network import Endpoint, LinkLostError
from tenure.waiting import Pool, Timers
from tests.remote.support import Contested

pytestmark = pytest.mark.spec("LINK-4")

HOST = "10.0.0.1"
CHECK, HEARTBEAT = encode(Frame.CHECK), encode(Frame.HEARTBEAT)


class ScriptedStream:
    """It gives out `arriving`, and records its calls. A send takes `send_s`."""

    def __init__(self, runtime):
        self.runtime, self.arriving, self.calls = runtime, [], []
        self.send_s, self.failure = 0, None

    def send(self, data, timeout):
        self.calls.append((data, timeout))
        self.runtime.sleep(self.send_s) if self.send_s else None
        if self.failure:
            raise LinkLostError(self.failure)

    def receive(self, timeout):
        self.calls.append(("receive", timeout))
        if self.arriving:
            return self.arriving.pop(0)
        self.runtime.sleep(timeout) if timeout else None
        return b""

    def cut(self):
        self.calls.append("cut")

    def close(self):
        self.calls.append("close")


@pytest.fixture
def world():
    world = World()
    world.sleep(100)  # so that a time cannot pass for a length of time
    yield world
    assert not world.crashes


@pytest.fixture
def runtime(world):
    return VirtualRuntime(world)


@pytest.fixture
def timers(runtime):
    return Timers(runtime, Pool(runtime, 1))


@pytest.fixture
def link(runtime, timers):
    link = Link(ScriptedStream(runtime), runtime, timers)
    yield link
    link.close()


def test_a_link_that_is_not_active_waits_in_one_piece_and_sends_nothing(world, link):
    with pytest.raises(LinkLostError, match=r"^it does not answer$"):
        link.receive(world.now + 8)

    assert link.stream.calls == [("receive", 8), "close"]
    with pytest.raises(LinkLostError, match=r"^it does not answer$"):
        link.send(CHECK)


def test_a_send_has_a_limit_and_its_failure_is_the_reason(link):
    link.stream.failure = "it reads nothing"

    with pytest.raises(LinkLostError, match=r"^it reads nothing$"):
        link.send(CHECK)
    assert link.stream.calls == [(CHECK, GREETING_S), "close"]


def test_an_active_link_is_looked_after_once_in_a_tick_with_no_wait(world, link, timers):
    link.silence_s, sets, set_timer = 1, [], timers.set
    timers.set = lambda *args: (sets.append(world.now), set_timer(*args))
    for _ in range(3):
        link.activate()
    assert len(sets) == 1

    world.sleep(4.5 * TICK_S)
    assert link.stream.calls.count(("receive", 0)) == 4
    world.sleep(1)

    assert set(link.stream.calls) == {("receive", 0), (HEARTBEAT, 0), "close"}
    assert link.loss == "it has gone silent"


@pytest.mark.parametrize("why", ["a frame waits", "it is in use", "it is lost"])
def test_a_look_reads_nothing_when(world, link, why):
    link.stream.arriving, link.stream.send_s = [encode(Frame.INTERRUPT) + CHECK], 1
    if why == "a frame waits":
        link.look()
    else:
        world.start(link.send, CHECK) if why == "it is in use" else link.close()
    calls = link.stream.calls.copy()

    link.look()

    assert link.stream.calls == calls
    assert (calls == [("receive", 0)]) == (why == "a frame waits")
    world.sleep(2)


def test_a_stream_that_another_thread_is_on_is_cut_and_not_closed(world, link):
    link.stream.send_s = 1
    world.start(link.send, CHECK)

    link.cut()

    assert (link.stream.calls[1:], link.loss) == (["cut"], "it was closed at this end")
    world.sleep(2)


def test_a_closed_link_is_looked_after_no_more(world, link):
    link.activate()

    link.close()

    assert (link.is_active, link.loss) == (False, "it was closed at this end")


@pytest.fixture
def listener(world, runtime, timers):
    listener = LinkListener(runtime, runtime, timers, "the owner", 7.5, lambda _: runtime.sleep(9))
    listener.lease = LeaseRecord(owner="the owner", address=listener.open(Endpoint(HOST, (1,))))
    yield listener
    listener.close()
    world.sleep(10)


@pytest.fixture
def dial(world, listener, timers):
    runtime = VirtualRuntime(world)
    dialer = Dialer(runtime, runtime, timers)
    return lambda **options: dialer.connect(listener.lease, 1, **options)


@pytest.mark.spec("WEB-15")
def test_a_link_for_requests_is_the_applications_if_there_is_one(
    world, runtime, listener, dial, monkeypatch
):
    def application(link):
        taken.append(link)
        runtime.sleep(1)

    monkeypatch.setattr(listening, "MAX_LINKS", 1)
    assert dial(for_requests=True).has_application is False
    world.settle()
    assert runtime.streams == []
    listener.application, taken = application, []

    assert [dial(for_requests=True).has_application for _ in range(2)] == [True, True]
    world.sleep(2)

    assert [link.stream for link in taken] == runtime.streams
    assert len(taken) == 2


def test_only_connections_that_have_yet_to_greet_count_as_handshakes(
    world, runtime, listener, dial, monkeypatch
):
    monkeypatch.setattr(listening, "MAX_HANDSHAKES", 1)
    began, other = world.now, VirtualRuntime(world)
    other.connect(HOST, 1, 1).close()
    dial(), dial()
    assert world.now - began < 0.02

    other.connect(HOST, 1, 1)
    dial()
    assert world.now - began == pytest.approx(HANDSHAKE_GRACE_S, abs=0.03)


def test_a_handshake_may_end_just_as_it_is_to_make_room(world, listener, dial, monkeypatch):
    monkeypatch.setattr(listening, "MAX_HANDSHAKES", 1)
    listener._handshakes = Contested()
    silent = VirtualRuntime(world).connect(HOST, 1, 1)

    assert (dial().owner, silent.other.is_closed) == ("the owner", False)


@pytest.mark.parametrize("what", ["an answer", "the acceptor"])
def test_a_close_waits_only_a_moment_for(world, runtime, listener, dial, what):
    dial()
    [link], [acceptor] = listener._links, listener._acceptors
    if what == "an answer":
        link.is_active = True
    else:
        acceptor.close = lambda: None
    began = world.now

    listener.close()

    assert (world.now - began, runtime.streams) == (pytest.approx(listening.CLOSE_S, abs=0.01), [])
    vars(acceptor).pop("close", None)


def test_a_connection_that_gets_no_thread_is_closed_and_takes_no_room(
    world, runtime, listener, dial, monkeypatch
):
    def refuse(_):
        del runtime.spawn
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(listening, "MAX_HANDSHAKES", 1)
    began, runtime.spawn = world.now, refuse
    with pytest.raises(LinkLostError, match="closed"):
        dial()

    dial()
    assert world.now == began


def test_a_crash_on_one_link_is_reported_and_ends_only_that_link(world, runtime, listener, dial):
    listener.application, runtime.report_crash = lambda _: 1 / 0, (crashes := []).append
    stream = VirtualRuntime(world).connect(HOST, 1, 1)
    stream.send(encode(Frame.HELLO, VERSION, True), 1)

    dial()

    assert ([type(each) for each in crashes], len(runtime.streams)) == ([ZeroDivisionError], 1)


@pytest.mark.spec("LINK-1")
@pytest.mark.parametrize(
    ("error", "why"),
    [(OSError(errno.EACCES, "Denied"), "Denied"), (UnicodeError(), "it is no host name")],
)
def test_a_failure_to_listen_names_its_cause(runtime, listener, error, why):
    def listen(host, port):
        raise error

    runtime.listen = listen

    with pytest.raises(UsageError, match=f"^cannot listen on {HOST}: {why}$"):
        listener.open(Endpoint(HOST))
