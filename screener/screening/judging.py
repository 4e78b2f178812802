"""Judges measurements against their stored runs, and stores the verdicts."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from itertools import groupby, islice

from screener.core.verdicts import Verdict
from screener.db import lineage, results
from screener.db.database import Connection
from screener.db.reading import read
from screener.db.times import from_stored, to_stored
from screener.db.writing import revise
from screener.judge import rollbacks
from screener.judge.baselines import WINDOW, Baselines
from screener.judge.entry import Entry
from screener.judge.judge import Judge, followed_metrics
from screener.judge.judgement import Result
from screener.judge.rules.policy import Policy
from screener.measure.measurement import Measurement

_BATCH = 500
_STRETCH = 32


@dataclass(frozen=True)
class Criteria:
    policy: Policy
    domain: str | None = None
    """What the run is being trained for."""
    finished: bool | None = None
    """Whether the run has ended, which counts for its last checkpoint. None leaves it to each."""


def record(
    connection: Connection,
    measurement: Measurement,
    criteria: Criteria,
    base: Result | None = None,
    no_base: str = "",
) -> Result:
    """Judge it against the earlier steps of its run, and store it. Later steps are left alone."""
    if base is not None and base.id is None:
        base = results.save(connection, base)
    now = datetime.now(UTC)
    number, position = results.locate(connection, measurement, now)
    # Stored before it is judged, so that queries over its run see it in place of an old version.
    entry = results.save_entry(
        connection,
        Entry(
            Result(measurement, Verdict.OK, now, id=number),
            position,
            base_id=base.id if base else None,
            no_base=no_base,
            domain=criteria.domain,
            finished=criteria.finished,
        ),
    )
    run_key, policy = measurement.location.run_key, criteria.policy
    stored = replace(entry, abandoned_at=_note_rollbacks(connection, measurement))
    outline = lineage.outline(connection, run_key, policy.accept_step)
    baselines = _baselines_before(connection, stored, policy, outline)
    alone = outline.first == outline.last and not outline.rollbacks
    echoes = {} if alone else lineage.echoes_of(connection, stored, baselines.previous)
    judge = Judge(policy, baselines, echoes)
    judged = judge.judge(stored, base, finished=_has_ended(stored, outline))
    revise(connection, [(stored, judged)])
    return judged.result


def record_base(connection: Connection, measurement: Measurement, policy: Policy) -> Result:
    """A stored verdict stands, since it may rest on a base of the base's own."""
    key = measurement.location.key
    stored = results.find(connection, key, measurement.fingerprint, [measurement.recipe])
    if stored and not stored.measurement.worth_retrying:
        return stored
    return record(connection, measurement, Criteria(policy))


def rejudge(connection: Connection, run_key: str, criteria: Criteria) -> list[Result]:
    """Judge a stored run again in step order. Returns the results whose findings changed."""
    changed: list[Result] = []
    pairs = replay(connection, run_key, criteria)
    while batch := list(islice(pairs, _BATCH)):
        changed += (new.result for old, new in batch if new.result.findings != old.result.findings)
        revise(connection, batch)
    return changed


def replay(
    connection: Connection, run_key: str, criteria: Criteria
) -> Iterator[tuple[Entry, Entry]]:
    """Each row of a run as it is stored and as it would be judged now. Writes nothing.

    Where the criteria leave the domain or the ending open, a row keeps what it was recorded with.
    """
    run = _Replay(connection, run_key, criteria)
    stored = read(connection, lineage.current_ids(connection, run_key))
    positions = (list(rows) for _, rows in _by_position(stored))
    while stretch := list(islice(positions, _STRETCH)):
        yield from run.judge_stretch(stretch)


class _Replay:
    def __init__(self, connection: Connection, run_key: str, criteria: Criteria) -> None:
        policy = criteria.policy
        self._criteria = criteria
        self._outline = outline = lineage.outline(connection, run_key, policy.accept_step)
        baselines = Baselines(followed_metrics(policy, {criteria.domain, *outline.domains}))
        self._lines = rollbacks.Lines(baselines, outline.rollbacks)
        self._judge = Judge(policy, baselines, lineage.echoes(connection, run_key))
        self._bases = {base.id: base for base in results.load(connection, outline.base_ids)}

    def judge_stretch(self, positions: Sequence[Sequence[Entry]]) -> list[tuple[Entry, Entry]]:
        evaluator = self._judge.evaluator
        if evaluator.unchanged_for >= _STRETCH:
            start = self._lines.fork()
            with evaluator.assuming_no_change():
                pairs = [pair for rows in positions for pair in self._judge_position(rows)]
            if evaluator.assumption_held():
                return pairs
            self._lines = start
        return [pair for rows in positions for pair in self._judge_position(rows)]

    def _judge_position(self, rows: Sequence[Entry]) -> Iterator[tuple[Entry, Entry]]:
        if rows[0].position == self._outline.accepted:
            self._lines.start_afresh()
        judged = [old if old.pruned else self._judge_row(old) for old in rows]
        self._lines.add(judged)
        return zip(rows, judged, strict=True)

    def _judge_row(self, old: Entry) -> Entry:
        criteria = self._criteria
        finished = old.finished if criteria.finished is None else criteria.finished
        new = replace(old, domain=criteria.domain or old.domain, finished=finished)
        self._judge.baselines = self._lines.of(old.abandoned_at)
        base = self._bases.get(old.base_id)
        return self._judge.judge(new, base, finished=_has_ended(new, self._outline))


def _note_rollbacks(connection: Connection, measurement: Measurement) -> datetime | None:
    """Mark the run's abandoned steps. Returns when this one was abandoned, if it was."""
    location = measurement.location
    if location.step is None or measurement.saved_at is None:
        return None
    saves = lineage.saves_if_disordered(connection, location.run_key)
    abandoned = rollbacks.abandoned(saves)
    if any(save.abandoned_at != abandoned.get(save) for save in saves):
        lineage.set_abandoned(connection, location.run_key, abandoned)
    own = location.stage, location.step, to_stored(measurement.saved_at)
    return next((from_stored(at) for save, at in abandoned.items() if save[:3] == own), None)


def _baselines_before(
    connection: Connection, entry: Entry, policy: Policy, outline: lineage.Outline
) -> Baselines:
    """What `replay` would have built up by this point, from only the rows that matter."""
    metrics = followed_metrics(policy, [entry.domain])
    since = outline.accepted if outline.accepted and outline.accepted <= entry.position else ""
    earlier: Iterable[Entry] = ()
    if outline.first != entry.position:
        earlier = lineage.landmarks(connection, entry, metrics, since=since, window=WINDOW)
    positions = [(position, list(rows)) for position, rows in _by_position(earlier)]
    baselines = Baselines(metrics)
    for position, rows in positions:
        if position < since:
            baselines.add(rows)
    if since:
        baselines = baselines.start_afresh()
    for position, rows in positions:
        if position >= since:
            baselines.add(rows)
    return baselines


def _by_position(entries: Iterable[Entry]) -> Iterator[tuple[str, Iterator[Entry]]]:
    return groupby(entries, key=lambda entry: entry.position)


def _has_ended(entry: Entry, outline: lineage.Outline) -> bool:
    if entry.finished is False or (entry.finished and entry.position == outline.last):
        return bool(entry.finished)
    says = entry.measurement.description.finished
    # With no steps anywhere, it is a finished model and not part of a run.
    return not outline.stepped if says is None else says


def difference(old: Result, new: Result) -> list[dict[str, object]]:
    """A row for `policy replay`, or none if the same rules fired at the same severities."""
    before, after = ({f.rule: f.severity for f in result.findings} for result in (old, new))
    if before == after:
        return []
    added = [
        f"{rule} (now {severity})" if rule in before else rule
        for rule, severity in after.items()
        if before.get(rule) != severity
    ]
    removed = [rule for rule in before if rule not in after]
    changes = {"was": old.verdict.value, "added": ", ".join(added), "removed": ", ".join(removed)}
    return [new.to_json() | changes]
