"""The warnings with which a fit says that it could have been better."""

import contextlib
import contextvars
import inspect
import os
import warnings
from collections.abc import Iterator

_PACKAGE = os.path.dirname(__file__) + os.sep
_is_a_stage = contextvars.ContextVar("is_a_stage", default=False)


class StartReplacedWarning(UserWarning):
    """A fit began from other values than those that it was given."""


class StillImprovingWarning(RuntimeWarning):
    """A fit reached its limit of iterations while its loss was still falling."""


class TooFewInducingWarning(UserWarning):
    """The data have detail that a fit's inducing inputs are too few to follow."""


@contextlib.contextmanager
def in_stages() -> Iterator[None]:
    """Fits in this thread are parts of a larger one, and only the whole is to be judged."""
    token = _is_a_stage.set(True)
    try:
        yield
    finally:
        _is_a_stage.reset(token)


def is_wanted() -> bool:
    return not _is_a_stage.get()


def warn(message: str, category: type[Warning]) -> None:
    """Warn at the line that called the library, however deep in it this is."""
    frame, level = inspect.currentframe(), 1
    ours = level
    while frame is not None:
        ours = level if frame.f_code.co_filename.startswith(_PACKAGE) else ours
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=ours + 1)
