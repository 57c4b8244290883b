"""The `site` fixture of the web tests."""

import pytest

from tenure import Runtime
from tests.fleet import Fleet
from tests.web.harness import Site


class OffsetWallClock(Runtime):
    """A real runtime whose wall clock is `skew` seconds ahead."""

    skew = 0

    def wall_ms(self):
        return super().wall_ms() + round(self.skew * 1000)


@pytest.fixture
def site(tmp_path):
    fleet = Fleet(tmp_path / "fleet", OffsetWallClock)
    yield Site(fleet)
    fleet.close()
