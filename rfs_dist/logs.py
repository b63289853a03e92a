"""The `rfs_dist` logger, through which every notice and progress line goes."""

import logging
import sys
from contextlib import suppress

from rfs_dist.text import escape_control_characters

_NULL_LOGGER = logging.Logger("rfs_dist.null", logging.CRITICAL + 1)


class TerminalFormatter(logging.Formatter):
    """Escapes control characters, which a data set or a model's name may contain."""

    def format(self, record: logging.LogRecord) -> str:
        return escape_control_characters(super().format(record))


class StderrHandler(logging.Handler):
    """Writes to the current `sys.stderr`, which notebooks and tests replace."""

    def emit(self, record: logging.LogRecord) -> None:
        with suppress(OSError):  # a job outlives the reader of its log, such as a closed terminal
            print(self.format(record), file=sys.stderr, flush=True)


def install_default_handler() -> None:
    """Print notices on stderr, unless the caller has already given the logger a handler."""
    logger = logging.getLogger("rfs_dist")
    logger.setLevel(logger.level or logging.INFO)
    if not logger.handlers:
        handler = StderrHandler()
        handler.setFormatter(TerminalFormatter())
        logger.addHandler(handler)
        logger.propagate = False  # or a handler of the root logger would print each line again


def get_main_rank_logger(name: str, is_main: bool) -> logging.Logger:
    """Return the logger `name` on the main rank, and one that discards messages on the others."""
    return logging.getLogger(name) if is_main else _NULL_LOGGER
