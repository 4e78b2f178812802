"""Finds checkpoints on the Hub: an org's repos, a repo's branches, a commit's folders."""

from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from pathlib import PurePosixPath

from screener.core.location import Location
from screener.sources.conventions import (
    checkpoints_in,
    folders_to_search,
    has_every_shard,
    weights_of,
)
from screener.sources.discovery import (
    Scan,
    Sighting,
    in_run_order,
    is_wanted,
    matches,
    recorded_step,
)
from screener.sources.hub.api import RepoHead, head_of, models_of, refs_of, title_of
from screener.sources.hub.repo_files import HubFolder
from screener.sources.identity import fingerprint
from screener.sources.steps import is_save, parse_step, place, pushed_step

__all__ = ["Commit", "RepoHead", "checkpoints_at", "head_of", "list_org", "list_refs"]


def list_org(org: str, include: Sequence[str] = (), exclude: Sequence[str] = ()) -> list[RepoHead]:
    """Newest first. A pattern may leave the org's name out. An unknown org has no repos."""
    heads = sorted(models_of(org), key=lambda head: head.modified_at, reverse=True)
    return [
        head for head in heads if is_wanted([head.id, head.id.partition("/")[2]], include, exclude)
    ]


def list_refs(repo: str, patterns: Sequence[str]) -> dict[str, str]:
    """The commit of each matching branch and tag, in order of stage and step."""

    def order(name: str) -> tuple[bool, int, int, str]:
        stage, step = parse_step(name)
        return step is None, stage, step or 0, name

    refs = refs_of(repo)
    return {name: refs[name] for name in sorted(refs, key=order) if matches([name], patterns)}


def checkpoints_at(repo: str, ref: str | None, commit: str, max_bytes: int | None = None) -> Scan:
    """What one commit holds, for one listing. It gives no dates, so each sighting is dated now."""
    pinned = Commit(repo, ref, commit)
    sightings, skipped = [], {}
    for each in in_run_order(pinned.sightings()):
        if max_bytes is not None and each.size_bytes > max_bytes:
            skipped[each.location.name] = (
                f"Its weights are {each.size_bytes:,} bytes, past the size cap of {max_bytes:,}."
            )
        else:
            sightings.append(each)
    if not sightings and not skipped:
        skipped[pinned.root.name] = "It holds no weights in a format that screener reads."
    return Scan(sightings, skipped)


class Commit:
    def __init__(self, repo: str, ref: str | None, commit: str) -> None:
        self.root = HubFolder.root_of(repo, ref, commit)
        self._repo = repo
        self._ref = ref
        self._commit = commit
        self._seen_at = datetime.now(UTC)

    def sightings(self, inside: str = "") -> Iterator[Sighting]:
        if (folder := self.root.find(inside)) is None:
            return
        name = inside.rpartition("/")[2]
        held = checkpoints_in(folder, name)
        for file in held:
            weights = weights_of(folder, file)
            yield Sighting(
                location=self.locate(folder, inside, file),
                fingerprint=fingerprint(folder, file),
                modified_at=self._seen_at,
                # A commit is atomic, but one upload may take several.
                complete=has_every_shard(list(weights)),
                size_bytes=sum(each.size for each in weights.values()),
            )
        for inner in folders_to_search(folder, name, None in held):
            yield from self.sightings(f"{inside}/{inner}".lstrip("/"))

    def locate(self, folder: HubFolder, inside: str, file: str | None) -> Location:
        within, stage, step = place(PurePosixPath(inside), file)
        if step is None:
            stage, step = parse_step(self._ref or "")
        if step is None and file is None:
            step = recorded_step(folder)
        if step is None and file is None and not inside and "training_args.bin" in folder.files:
            # Saves in subfolders count steps, among which an epoch would look like a rollback.
            epochs = not any(map(is_save, folder.folders))
            step = pushed_step(title_of(self._repo, self._commit), epochs)
        run = f"{self._repo}:{within}" if within.parts else self._repo
        return Location(
            source="hub",
            root=self._repo,
            name=f"{folder.name}{'/' if inside else ':'}{file}" if file else folder.name,
            run=run,
            run_key=run,
            ref=self._ref,
            commit=self._commit,
            subfolder=inside,
            file=file,
            stage=stage,
            step=step,
        )
