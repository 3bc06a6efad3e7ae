"""The format of the log: text or JSON lines, in which text from a client cannot pass for a line of the server's."""

import json
import logging
import re
from datetime import UTC, datetime

from tabby_core.config.settings import Logging
from tabby_core.runtime.request_context import open_request

_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069]")
# Any other attribute of a record came from the `extra` of the call that logged it.
_STANDARD_ATTRIBUTES = {*vars(logging.makeLogRecord({})), "message", "asctime", "color_message"}


class LogFormatter(logging.Formatter):
    """Adds the request's id and its key's name to a record. It runs on the thread that logs, which knows them."""

    def __init__(self, settings: Logging | None = None) -> None:
        super().__init__(datefmt="%Y-%m-%d %H:%M:%S")
        self.settings = settings or Logging()

    def format(self, record: logging.LogRecord) -> str:
        context = open_request()
        fields = context.log_fields() if context else {}
        fields |= {name: value for name, value in vars(record).items() if name not in _STANDARD_ATTRIBUTES}
        fields = {name: value for name, value in fields.items() if value is not None and value != ""}
        return self._as_json(record, fields) if self.settings.log_format == "json" else self._as_text(record, fields)

    def _as_text(self, record: logging.LogRecord, fields: dict[str, object]) -> str:
        request = " ".join(str(fields[name]) for name in ("request_id", "key_name") if name in fields)
        time = self.formatTime(record, self.datefmt) if self.settings.log_timestamps else ""
        request_label = f"[{request}]" if request else ""
        line = " ".join(filter(None, (time, record.levelname, request_label, super().format(record))))
        # Control characters are escaped and further lines are indented, so that nothing passes for another record.
        return _CONTROL_CHARACTER.sub(lambda match: ascii(match[0]).strip("'"), line).replace("\n", "\n    ")

    def _as_json(self, record: logging.LogRecord, fields: dict[str, object]) -> str:
        line: dict[str, object] = {}
        if self.settings.log_timestamps:
            line["time"] = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        line |= {"level": record.levelname, "logger": record.name, "message": record.getMessage()}
        line |= {name: value for name, value in fields.items() if name not in line}
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line, default=str)  # it is ASCII, so no character can break the line


def configure_log(settings: Logging) -> None:
    """Apply the settings to each handler that has a `LogFormatter`. A program that embeds the server may have none."""
    for handler in logging.getLogger().handlers:
        if isinstance(handler.formatter, LogFormatter):
            handler.formatter.settings = settings
