"""ORM-4: what SQLAlchemy raises in place of an error that it has caught."""

import copy
import traceback

from sqlalchemy.engine import ExceptionContext
from sqlalchemy.exc import DBAPIError, SQLAlchemyError

from tenure.errors import TenureError

_HIDDEN = "a column's type refused a value, which is not shown"


def translate(context: ExceptionContext) -> BaseException | None:
    """SQLAlchemy's `handle_error` hook. None lets it raise what it meant to."""
    error, wrapper = context.original_exception, context.sqlalchemy_exception
    if wrapper is None:
        return None
    if isinstance(error, TenureError):
        # It is raised `from error`, and must not become its own cause.
        return copy.copy(error)
    wrapper.params = None
    if not isinstance(wrapper, DBAPIError) and _may_quote_a_value(error):
        error.args = (_HIDDEN,)
        error.__cause__ = error.__context__ = None
        wrapper.args = (f"({type(error).__name__}) {_HIDDEN}",)
    return None


def _may_quote_a_value(error: BaseException) -> bool:
    """Whether one of SQLAlchemy's own types raised it, with a message that is not a literal."""
    *_, (frame, _line) = traceback.walk_tb(error.__traceback__)
    return (
        frame.f_globals.get("__name__", "").startswith("sqlalchemy.")
        and not isinstance(error, SQLAlchemyError)
        and str(error) not in frame.f_code.co_consts
    )
