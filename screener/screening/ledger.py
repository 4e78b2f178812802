"""One owner's judgements: adds saves to its runs, and folds over whatever they have made stale."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from screener.core.collector import collector_paused
from screener.core.location import position_of, step_position
from screener.core.verdicts import Verdict
from screener.db.database import Connection, Database
from screener.db.owners import OwnedRun
from screener.db.runs import judgements, lineage, run_states, timeline
from screener.db.runs.reading import read
from screener.db.runs.run_states import RunState
from screener.judge import attempts
from screener.judge.changes.copies import implicated
from screener.judge.entry import BaseRef, Entry
from screener.judge.fold import Criteria, Fold, Outline
from screener.judge.health import health_of
from screener.judge.judgement import Result
from screener.measure.measurement import Measurement

_POSITIONS_AT_ONCE = 512
_POSITIONS_PREVIEWED = 32
# Nobody else can use the store meanwhile, so a long run is judged over several transactions.
_SECONDS_AT_ONCE = 0.3
# A save that arrives before later steps makes them all stale. So a backfill is judged whenever it
# has doubled, which costs twice its length and not the square, or after this many seconds a row.
_PATIENCE_PER_ROW = 1.0


@dataclass
class Progress:
    judged: list[tuple[Entry, Entry]] = field(default_factory=list)
    """Each row as it was and as it now is."""
    done: bool = True
    uneventful: bool = True
    """The run was steady, and has only grown by checkpoints that are ok."""


@dataclass(frozen=True)
class Ledger:
    owner: str
    criteria: Criteria

    def run(self, key: str) -> OwnedRun:
        return OwnedRun(self.owner, key)

    def state(self, connection: Connection, run_key: str) -> RunState:
        return run_states.load(connection, self.owner, run_key).get(run_key, RunState())

    def record(self, connection: Connection, measurement: Measurement, base: BaseRef) -> int:
        """Returns the id of its row, which has a verdict once its run has been judged."""
        return judgements.record(connection, self.owner, measurement, base)

    def owes(self, state: RunState) -> bool:
        return bool(state.stale) or state.criteria != self.criteria.digest

    def should_wait(self, connection: Connection, state: RunState) -> bool:
        """Whether to put off judging a run, if more of its saves are about to come."""
        waited = abs((connection.now - (state.stale_since or connection.now)).total_seconds())
        return 2 * state.unjudged < state.stale and waited < _PATIENCE_PER_ROW * state.stale

    def judge(
        self, connection: Connection, run_key: str, state: RunState, *, ended: bool = False
    ) -> Progress:
        """Judge some of what is stale. Call it in one transaction after another until done."""
        deadline, run = time.monotonic() + _SECONDS_AT_ONCE, self.run(run_key)
        progress = Progress(uneventful=state.steady)
        changes = [self._note_attempts(connection, run, steady=state.steady)]
        outline = lineage.outline(connection, run, self.criteria.policy.accept_step, ended=ended)
        if ended or state.ended:
            changes.append(lineage.first_wrongly_ended(connection, run, outline))
        if state.criteria != self.criteria.digest:
            changes.append("")
        if (first := min((at for at in changes if at is not None), default=None)) is not None:
            judgements.mark_stale(connection, run, first)
            progress.uneventful = False

        while ids := lineage.next_stale(connection, run, _POSITIONS_AT_ONCE):
            if progress.judged and time.monotonic() > deadline:
                progress.done = False
                break
            with collector_paused():
                progress.judged += self._fold(connection, run, ids, outline)
        progress.uneventful &= all(new.result.verdict is Verdict.OK for _, new in progress.judged)

        if progress.judged or not progress.uneventful:
            since = progress.judged[0][1].position if progress.uneventful else ""
            points = timeline.load(connection, run, since) if progress.done else []
            health = health_of(points) if points else None
            run_states.save(connection, run, self.criteria.digest, health, ended=ended)
        return progress

    def judge_all(
        self, database: Database, run_key: str, *, ended: bool = False
    ) -> list[tuple[Entry, Entry]]:
        """Returns the rows whose findings changed, as they were and as they are."""
        changed, progress = [], Progress(done=False)
        while not progress.done:
            with database.transaction() as connection:
                state = self.state(connection, run_key)
                progress = self.judge(connection, run_key, state, ended=ended)
            changed += [p for p in progress.judged if p[0].result.findings != p[1].result.findings]
        return changed

    def preview(
        self, connection: Connection, measurement: Measurement, base: BaseRef, *, later: bool
    ) -> list[Entry]:
        """This save as it would be judged, with its doubts, and perhaps the ``later`` ones too."""
        run, now = self.run(measurement.location.run_key), connection.now
        position = position_of(measurement.location, measurement.saved_at or now)
        entries = [Entry(Result(measurement, Verdict.OK, now), position, base)]
        ended = self.state(connection, run.key).ended
        entries += lineage.after(connection, run, position, _POSITIONS_PREVIEWED) if later else []
        outline = lineage.outline(connection, run, self.criteria.policy.accept_step, ended=ended)
        outline = replace(outline, bases=_bases_of(connection, entries))
        past = lineage.past_of(connection, run, entries[0])
        return list(Fold(self.criteria, outline, past, doubting=True).judge(entries))

    def _fold(
        self, connection: Connection, run: OwnedRun, ids: Sequence[int], outline: Outline
    ) -> list[tuple[Entry, Entry]]:
        stale = list(read(connection, ids, with_tensors=ids))
        past = lineage.past_of(connection, run, stale[0])
        if stale[0].abandoned_at:
            accepted = [*outline.accepted, *lineage.accepted_before_rollback(connection, run)]
            outline = replace(outline, accepted=sorted(accepted))
        outline = replace(
            outline,
            repeats=lineage.repeated_weights(connection, run, stale, past),
            bases=_bases_of(connection, stale),
        )
        judged = list(zip(stale, Fold(self.criteria, outline, past).judge(stale), strict=True))
        judgements.revise(connection, judged)
        newcomers = (new for old, new in judged if old.memory is None)
        if twins := [twin for new in newcomers for twin in implicated(new, outline.repeats)]:
            judgements.mark_stale(connection, run, min(twin.position for twin in twins))
        return judged

    def _note_attempts(self, connection: Connection, run: OwnedRun, *, steady: bool) -> str | None:
        """Mark the run's abandoned steps. Returns the first position for which that is news."""
        saves = lineage.saves_if_disordered(connection, run, steady=steady)
        abandoned = attempts.abandoned(saves, lineage.arrivals(connection, run)) if saves else {}
        changed = [save for save in saves if save.abandoned_at != abandoned.get(save.id)]
        if not changed:
            return None
        lineage.set_abandoned(connection, {save.id: abandoned.get(save.id) for save in changed})
        return min(step_position(save.stage, save.step) for save in changed)


def _bases_of(connection: Connection, entries: Sequence[Entry]) -> dict[int | None, Measurement]:
    ids = list({entry.base.id for entry in entries if entry.base.id})
    return {base.result.id: base.measurement for base in read(connection, ids, ids)}
