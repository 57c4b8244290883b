"""What the tests of remote calls share."""

from models.defaults import TTL
from tenure.link.frames import Frame, FrameReader

SILENCE = 0.75 * TTL
COUNT = "with n(i) as (select 1 union all select i + 1 from n limit {}) select {} from n"

_KINDS = {number: name for name, number in vars(Frame).items() if name.isupper()}


def listening(fleet, **settings):
    return fleet.replica(listen="10.0.0.1", **settings)


def ids(count):
    return [f"t-{number:032x}" for number in range(count)]


def query(sql, *parameters):
    return lambda db: db.execute(sql, parameters).fetchall()


class Wire:
    """Records the frames that a replica sends, and can act as one is sent."""

    def __init__(self, replica):
        self.frames = []
        self.heartbeats = 0
        self._hooks = {}
        replica.runtime.pass_link_point = self._pass

    def _pass(self, stream, when, data):
        [frame] = FrameReader().feed(data)
        kind = _KINDS[frame[0]]
        if when == "after":
            self.heartbeats += kind == "HEARTBEAT"
            self.frames += [] if kind == "HEARTBEAT" else [(kind, *frame[1:])]
        if hook := self._hooks.pop((when, kind), None):
            hook(stream)

    def on(self, when, kind, hook):
        """Once, call `hook(stream)` `before` or `after` a frame of this kind is sent."""
        self._hooks[when, kind] = hook

    def kinds(self):
        """Those sent since this was last asked."""
        kinds = [frame[0] for frame in self.frames]
        self.frames.clear()
        return kinds


def drop(stream):
    stream.other.cut()


def stall(stream):
    stream.is_stalled = stream.other.is_stalled = True


def drop_links(replica):
    for stream in replica.runtime.streams.copy():
        drop(stream)


def stall_links(replica):
    for stream in replica.runtime.streams:
        stall(stream)


def cut_off(replica):
    """As a crash on another machine looks: no renewal, no listener and no link."""
    replica.leases.down = replica.copies.down = True
    replica.runtime.close_sockets()


class Stopwatch:
    """Virtual seconds since it was made."""

    def __init__(self, fleet):
        self._world, self._began = fleet.world, fleet.world.now

    @property
    def seconds(self):
        return self._world.now - self._began


class Contested(dict):
    """A table from which another thread takes each entry just before it is popped."""

    def pop(self, key, *default):
        super().pop(key, None)
        return super().pop(key, *default)
