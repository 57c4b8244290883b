from tests.copies.conftest import fleet, small_parts

__all__ = ["fleet", "small_parts"]
