"""When to try again."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Retries:
    """Times are in seconds."""

    first_pause: float = 1.0
    longest_pause: float = 300.0
    """An outage is waited out for ever, and noticed to be over within this."""
    own_faults: tuple[float, ...] = (2.0, 60.0, 900.0)
    """After a checkpoint's own failures: long enough in all for a busy GPU or memory to clear."""
    tries: int = 3
    """Of one request, before its failure is an outage."""
    patience: float = 20.0
    """For one request to be answered in full, or to keep up ``slowest_rate``."""
    slowest_rate: float = 1000.0
    """In bytes a second. A hundred requests that share 1 Mbit/s still keep it up."""

    def pause(self, failures: int, asked: float | None = None) -> float:
        """After so many failures in a row, and no less than the other side ``asked`` for."""
        doubled = self.first_pause * 2.0 ** min(failures - 1, 30)
        return max(min(doubled, self.longest_pause), asked or 0.0)
