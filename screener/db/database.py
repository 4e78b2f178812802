"""One DuckDB file that nobody holds open.

DuckDB lets a single process open a file for writing, and then no other may read it. So every
access takes a lock on a side file, attaches the database, runs one short transaction and detaches.
Never keep a connection across a network call or a measurement.
"""

import re
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import datetime
from pathlib import Path

import duckdb
from filelock import FileLock, Timeout

from screener.core.clock import Clock
from screener.core.errors import StoreError, UsageError
from screener.core.text import literal
from screener.db import migrations

Engine = duckdb.DuckDBPyConnection

# Files of this format open in DuckDB 1.4 and later, which users' notebooks may still run.
_STORAGE_VERSION = "v1.4.0"
_ENGINE_SETTINGS: dict[str, str | bool | int | float | list[str]] = {
    "autoinstall_known_extensions": False,
    "python_enable_replacements": False,
    "threads": 2,
}
_POLL_SECONDS = 0.005
_LONGEST_COURTESY = 1.0  # Seconds; several ordinary transactions.
_CHECKSUM_MISMATCH = re.compile(r"computed checksum (\d+) does not match .* at location (\d+)")
_STORAGE_FAILURES = (
    duckdb.IOException,
    duckdb.FatalException,
    duckdb.TransactionException,
    duckdb.SerializationException,
    OSError,
)


class Connection:
    """One transaction's way into the store."""

    def __init__(self, engine: Engine, now: datetime) -> None:
        self.execute = engine.execute
        self.now = now
        """When it began. All that it writes bears this time."""


class Database:
    """The store. With no path it lives in memory. Threads may share one."""

    def __init__(
        self, path: Path | None, *, patience: float = 30.0, clock: Clock = Clock()
    ) -> None:
        self.clock = clock
        self.path = path and path.resolve()
        self.patience = patience
        """Seconds to wait for another program to let go of the file."""
        self._threads = threading.RLock()
        self._engine: Engine | None = None
        self._migrated = False

    @contextmanager
    def transaction(self) -> Iterator[Connection]:
        """All of the block's writes, or none. Creates and upgrades the file as needed."""
        with self._attached(read_only=False) as connection:
            if not self._migrated:
                migrations.apply(connection)
                self._migrated = True
            with migrations.atomically(connection):
                yield Connection(connection, self.clock.now())

    @contextmanager
    def reading(self) -> Iterator[Connection]:
        """A connection that needs no write permission, unless the file must first be upgraded."""
        if self.path is not None and _is_blank(self.path):
            raise UsageError(
                f"There is no database at {self.path}. Screen something first, or pass --db."
            )
        with self._attached(read_only=True) as connection:
            if self._migrated or not migrations.pending(connection):
                yield Connection(connection, self.clock.now())
                return
        with self.transaction() as upgraded:
            yield upgraded

    def close(self) -> None:
        with self._threads:
            engine, self._engine, self._migrated = self._engine, None, False
            if engine is not None:
                engine.close()

    @contextmanager
    def _attached(self, *, read_only: bool) -> Iterator[Engine]:
        with self._threads:
            # Starting an engine costs five times as much as attaching a file to a running one.
            self._engine = engine = self._engine or duckdb.connect(config=_ENGINE_SETTINGS)
            if self.path is None:
                yield engine
                return
            try:
                with self._file_lock(self.path, read_only):
                    self._attach(engine, self.path, read_only)
                    try:
                        yield engine
                    finally:
                        self._detach(engine)
            except _STORAGE_FAILURES as error:
                self.close()
                raise StoreError(
                    f"Cannot use the database {self.path}: {error}. "
                    "Check the free space, the permissions and that it is a screener database."
                ) from error

    @contextmanager
    def _file_lock(self, path: Path, read_only: bool) -> Iterator[None]:
        lock = FileLock(f"{path}.lock", timeout=self.patience)
        with ExitStack() as stack:
            try:
                with _next_in_line(path, min(self.patience, _LONGEST_COURTESY)):
                    stack.enter_context(lock.acquire(poll_interval=_POLL_SECONDS))
            except Timeout as error:
                raise StoreError(
                    f"Another screener process has held {path} for {self.patience:.0f} s. "
                    "Try again when it has finished."
                ) from error
            except OSError:
                # A reader may lack the right to the side file; DuckDB's own lock still guards it.
                if not read_only:
                    raise
            yield

    def _attach(self, engine: Engine, path: Path, read_only: bool) -> None:
        if not read_only and _is_blank(path):
            _create(engine, path)
            self._migrated = False
        deadline = time.monotonic() + self.patience
        mended: set[int] = set()
        while True:
            try:
                mode = "READ_ONLY" if read_only else "READ_WRITE"
                engine.execute(f"ATTACH {literal(str(path))} AS store (TYPE duckdb, {mode})")
                engine.execute("USE store")
                return
            except duckdb.Error as error:
                if mismatch := _CHECKSUM_MISMATCH.search(str(error)):
                    _mend_torn_block(path, int(mismatch[2]), int(mismatch[1]), mended)
                    continue
                if "Could not set lock on file" not in str(error):
                    raise
                if time.monotonic() > deadline:
                    holder = str(error).partition("Conflicting lock is held in ")[2]
                    raise StoreError(
                        f"{path} is open in {holder.partition('. ')[0] or 'another program'}. "
                        "Close it there; `screener sql` reads without blocking anyone."
                    ) from error
                time.sleep(0.1)

    def _detach(self, engine: Engine) -> None:
        try:
            engine.execute("USE memory; DETACH store")
        except duckdb.Error:
            # What was committed is safe in the write-ahead log. Only this engine is spoilt.
            with suppress(duckdb.Error):
                self.close()


@contextmanager
def _next_in_line(path: Path, patience: float) -> Iterator[None]:
    """Keeps a busy process from taking the database straight back while another waits for it.

    It is only a courtesy, so that a waiter who was suspended cannot shut everyone out.
    """
    with ExitStack() as stack:
        with suppress(OSError):  # Timeout is one.
            line = FileLock(f"{path}.next.lock", timeout=patience)
            stack.enter_context(line.acquire(poll_interval=_POLL_SECONDS))
        yield


def _mend_torn_block(path: Path, offset: int, checksum: int, mended: set[int]) -> None:
    """Make a block readable again that a kill left half-written.

    DuckDB's checkpoint fills the free parts of a metadata block by writing all of it in place. The
    parts in use get the same bytes, so a torn write spoils only the checksum. A write-ahead log
    shows that the last writer did not finish; with none, the damage has another cause.
    """
    if offset in mended or _is_blank(Path(f"{path}.wal")):
        raise StoreError(
            f"The database {path} is damaged. Restore it, or move it away to start anew."
        )
    mended.add(offset)
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(checksum.to_bytes(8, "little"))


def _is_blank(path: Path) -> bool:
    """An empty file, as ``touch`` or a volume mount leaves, is one that DuckDB would refuse."""
    return not path.exists() or path.stat().st_size == 0


def _create(engine: Engine, path: Path) -> None:
    """Make the file under another name, so that a kill cannot leave half a header in its place."""
    draft = path.with_name(f"{path.name}.new")
    draft.unlink(missing_ok=True)
    options = f"TYPE duckdb, STORAGE_VERSION '{_STORAGE_VERSION}'"
    engine.execute(f"ATTACH {literal(str(draft))} AS draft ({options}); DETACH draft")
    draft.replace(path)
