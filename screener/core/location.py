"""Where a checkpoint is, and where it stands in its run."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Location:
    """Plain data, so that it can wait in the queue and travel to a worker."""

    source: str
    """Its row in ``sources.table``: ``dir``, ``bucket`` or ``hub``."""
    root: str
    """An absolute folder, a bucket's URL with its prefix, or a repo id."""
    name: str
    """As people see it: ``runs/sft/checkpoint-500`` or ``org/name@step1000:subfolder``."""
    run: str
    """As people see it: ``runs/sft`` or ``org/name``."""
    run_key: str
    """The run, whatever the working directory: an absolute path, or the same as ``run``."""
    ref: str | None = None
    """The Hub branch, tag or commit that was asked for; None is the default branch."""
    commit: str | None = None
    """The Hub commit that ``ref`` pointed to. Every read is pinned to it."""
    subfolder: str = ""
    """Inside a Hub repo."""
    file: str | None = None
    """One weights file of the folder, where that file is the checkpoint."""
    stage: int = 0
    """Orders before ``step``, for runs whose steps start again at each training stage."""
    step: int | None = None

    @property
    def key(self) -> str:
        """Names this place for good: unchanged by a new commit, an overwrite or a ``cd``."""
        ref = f"@{self.ref}" if self.ref else ""
        inside = "/".join(part for part in (self.subfolder, self.file) if part)
        separator = ":" if self.source == "hub" else "/"
        return f"{self.root}{ref}{separator}{inside}" if inside else f"{self.root}{ref}"

    @property
    def label(self) -> str:
        """A branch with no step moves on, so only the commit says which version is meant."""
        if self.commit and self.step is None:
            return f"{self.name} (commit {self.commit[:8]})"
        return self.name
