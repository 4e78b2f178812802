"""The daemon's log: one line for each event, as text or JSON, on stderr."""

import json
import logging
from datetime import UTC, datetime

from screener.core.text import printable, redact

_FIELDS = ("source", "checkpoint", "verdict")
"""Given to the logger as ``extra``, and kept as keys of a JSON line."""


def configure(log_format: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Lines(as_json=log_format == "json"))
    logger = logging.getLogger("screener")
    logger.handlers = [handler]
    logger.setLevel(logging.INFO)


class _Lines(logging.Formatter):
    def __init__(self, *, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        moment = datetime.fromtimestamp(record.created, UTC)
        level, message = record.levelname.lower(), redact(record.getMessage())
        trace = redact(self.formatException(record.exc_info)) if record.exc_info else ""
        if not self._as_json:
            line = f"{moment:%Y-%m-%dT%H:%M:%SZ} {level:<7} {printable(message)}"
            return "\n    ".join([line, *map(printable, trace.splitlines())])
        event = {"time": moment.isoformat(timespec="milliseconds"), "level": level}
        event |= {key: redact(str(vars(record)[key])) for key in _FIELDS if key in vars(record)}
        return json.dumps(event | {"message": message} | ({"traceback": trace} if trace else {}))
