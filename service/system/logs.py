"""Log lines that carry the id of the request they are about."""

import logging
from contextvars import ContextVar

request_id: ContextVar[str] = ContextVar("request_id", default="-")


def _add_request_id(record: logging.LogRecord) -> bool:
    record.request_id = request_id.get()
    return True


def configure_logging(level: str) -> None:
    """Write the service's records from `level` up, and libraries' warnings, to standard error."""
    # What the format does not show need not be looked up, as the logging HOWTO advises.
    logging.logThreads = logging.logProcesses = logging.logMultiprocessing = False
    handler = logging.StreamHandler()
    handler.addFilter(_add_request_id)
    logging.basicConfig(
        format="%(asctime)s %(levelname)s %(name)s [%(request_id)s] %(message)s",
        handlers=[handler],
        force=True,
    )
    logging.getLogger("service").setLevel(level)
