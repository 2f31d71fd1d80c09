"""This module sets up the server's log, as text on a terminal and as JSON anywhere else."""

import logging
import os
import sys

import structlog
from structlog.typing import Processor

from ..settings import Settings


def start_logging(settings: Settings, handler: logging.Handler | None = None) -> None:
    """The log goes to the handler, or else to standard error."""
    at_terminal = not handler and sys.stderr.isatty()
    as_text = settings.log_format == "text" or (settings.log_format == "auto" and at_terminal)
    renderer: Processor = (
        # Not the rich traceback, which would print local variables, and so users' text.
        structlog.dev.ConsoleRenderer(
            colors=at_terminal, exception_formatter=structlog.dev.plain_traceback
        )
        if as_text
        else structlog.processors.JSONRenderer()
    )
    formatter = structlog.stdlib.ProcessorFormatter(
        processor=renderer,
        foreign_pre_chain=[
            structlog.processors.TimeStamper("iso"),
            structlog.stdlib.add_log_level,
            structlog.stdlib.ExtraAdder(),
            structlog.processors.format_exc_info,
        ],
    )
    handler = handler or logging.StreamHandler()
    handler.setFormatter(formatter)
    logging.basicConfig(handlers=[handler])
    if not as_text:
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    logging.captureWarnings(True)
    logging.getLogger("earlyfill").setLevel(settings.log_level.upper())
