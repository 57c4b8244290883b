"""The tests of the operations use the same stores in memory as those of the copies."""

from tests.copies.conftest import fleet, small_parts

__all__ = ["fleet", "small_parts"]
