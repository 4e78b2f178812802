"""Gives a one-off command the rest of a run: others' measurements, to be judged its own way."""

from collections.abc import Mapping
from itertools import takewhile

from screener.core.depth import Depth
from screener.db import facts, judgements
from screener.db.database import Connection, Database
from screener.db.reading import read
from screener.db.sightings import Seen, other_saves
from screener.judge.entry import BaseRef
from screener.measure.assembly import assemble
from screener.measure.measurement import Measurement
from screener.screening.plan import Plan

_AT_ONCE = 20


def adopt_history(
    database: Database, plan: Plan, asked: Mapping[int, tuple[Measurement, BaseRef]]
) -> None:
    """``asked`` holds the rows that were just screened, whose base is taken for their run's."""
    with database.reading() as connection:
        saves = other_saves(connection, plan.ledger.owner, asked.keys())
    latest = {
        measurement.location.run_key: (measurement, ref) for measurement, ref in asked.values()
    }
    wanted = []
    for seen in saves:
        like, base = latest[seen.run_key]
        stage_ids = _usable(seen, plan, like)
        if stage_ids and not _is_current(seen, stage_ids, base):
            wanted.append((seen, stage_ids, base))
    for start in range(0, len(wanted), _AT_ONCE):
        with database.transaction() as connection:
            for save in wanted[start : start + _AT_ONCE]:
                _adopt(connection, plan, *save)


def _usable(seen: Seen, plan: Plan, like: Measurement) -> list[int]:
    """As many of the recipe's stages as there are, or else what an earlier release measured.

    A probe of other text or another budget will do, and another base's tokenizer, since readings
    say how they were taken. Another base's weights will not.
    """
    lenders = [None, like.borrowed]
    if like.description.layout != "peft":
        lenders += [stage["borrowed"] for stage in seen.stages]
    for lender in lenders:
        stored = {s["recipe"]: s["id"] for s in seen.stages if s["borrowed"] == lender}
        probes = (s["id"] for s in seen.stages if (s["borrowed"], s["depth"]) == (lender, "probe"))
        if (wanted := plan.recipe.stages.get(Depth.PROBE)) and (first := next(probes, None)):
            stored.setdefault(wanted, first)
        if digests := list(takewhile(stored.__contains__, plan.recipe.stages.values())):
            return [stored[digest] for digest in digests]
    return [stage["id"] for stage in seen.stages if not stage["recipe"]][-1:]


def _is_current(seen: Seen, stage_ids: list[int], base: BaseRef) -> bool:
    if (own := seen.own) is None:
        return False
    same_base = own["base_id"] == base.id
    if own["context"]:
        return same_base and bool(own["stage_ids"] == stage_ids)
    return same_base or bool(own["base_target"] != base.target)


def _adopt(
    connection: Connection, plan: Plan, seen: Seen, stage_ids: list[int], base: BaseRef
) -> None:
    [theirs] = read(connection, [seen.id])
    save = theirs.measurement
    measurement = assemble(save.location, plan.recipe, facts.load(connection, stage_ids))
    judgements.record(
        connection,
        plan.ledger.owner,
        measurement.described_as(save.description),
        base,
        context=seen.own is None or seen.own["context"],
        seen_at=theirs.result.screened_at,
    )
