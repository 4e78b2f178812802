"""Set-up that several commands share."""

import logging
import os
import sys
from contextlib import suppress
from pathlib import Path

from screener.core.resources import Resources
from screener.core.settings import PathArgument, Settings, database_file
from screener.core.text import did_you_mean, printable, redact

_CONFIG = Path("screener.yaml")
_DATABASE = Path("screener.duckdb")

log = logging.getLogger(__name__)


def database_path(given: PathArgument | None) -> Path | None:
    """The path given, or the one in ./screener.yaml, or the default. ``:memory:`` gives None."""
    if given is None and _CONFIG.is_file():
        given = _configured_database()
    return database_file(given or _DATABASE)


def _configured_database() -> Path:
    """Read only this key. Validating the whole config would slow ``status`` by a quarter."""
    from screener.core.userfiles.documents import read_yaml

    settings = read_yaml(_CONFIG)
    if isinstance(settings, dict):
        named = settings.get("database")
        if isinstance(named, str) and named.strip():
            return Path(named)
        if not did_you_mean("database", (str(key).lower() for key in settings)):
            return _DATABASE
    from screener.daemon.config import load_config  # It explains what is wrong.

    return load_config(_CONFIG).database


def with_config(settings: Settings) -> Settings:
    """Fill in the database and the config's resources.

    The default database is left out where it is unwritable or would do harm.
    """
    path = database_path(given := settings.get("db"))
    if given is None and path == _DATABASE and (reason := _why_not_here()):
        log.warning("Nothing is stored, as %s. Pass --db FILE to keep the results.", reason)
        path = None
    return settings | {"db": path, "resources": _configured_resources()}


def _configured_resources() -> Resources:
    if not _CONFIG.is_file():
        return Resources()
    from screener.core.userfiles.documents import read_yaml

    settings = read_yaml(_CONFIG)
    if not (isinstance(settings, dict) and did_you_mean("resources", map(str, settings))):
        return Resources()
    from screener.daemon.config import load_config, load_resources

    if "resources" not in settings:
        load_config(_CONFIG)  # It explains the slip.
    return load_resources(settings.get("resources") or {}, _CONFIG)


def _why_not_here() -> str | None:
    from screener.sources.local.directories import is_training_output

    if not os.access(".", os.W_OK) or (_DATABASE.exists() and not os.access(_DATABASE, os.W_OK)):
        return f"./{_DATABASE} cannot be written"
    # A new file would be uploaded with the model, and would change which save Trainer deletes.
    if not _DATABASE.exists() and is_training_output("."):
        return "this folder is a checkpoint or a run"
    return None


def log_to_stderr() -> None:
    """Show screener's own log on stderr, as plain lines."""
    logger = logging.getLogger("screener")
    logger.handlers = [_PlainLines()]
    logger.setLevel(logging.INFO)


class _PlainLines(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # sys.stderr is looked up each time, because a progress bar replaces it.
        with suppress(OSError):
            print(printable(redact(record.getMessage())), file=sys.stderr)
