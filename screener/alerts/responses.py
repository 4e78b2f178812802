"""What a person can do about an incident: accept the change, or silence it."""

import glob
from dataclasses import replace
from datetime import timedelta

from screener.core.errors import UsageError
from screener.db.alerts import incidents, silences
from screener.db.alerts.incidents import Incident
from screener.db.alerts.silences import Silence
from screener.db.database import Connection
from screener.db.runs import judgements
from screener.db.runs.reading import read

WHAT_ACCEPTING_CLEARS = (
    "That clears a change from earlier saves. A fault that shows in the model alone stays open."
)


def can_accept(connection: Connection, incident: Incident) -> bool:
    """Accepting moves the baselines, so it cannot cure a finding that rests on none."""
    if not (incident.is_open and incident.extent.focus):
        return False
    relative = {name for e in read(connection, [incident.extent.focus]) for name in e.derived}
    return all(
        any(each.baseline or each.metric in relative for each in finding.comparisons)
        for finding in incident.report.findings
    )


def accept(connection: Connection, incident: Incident, *, accepted: bool) -> None:
    """Baselines start afresh at each of its checkpoints, once the daemon has judged them again."""
    name = f"Incident {incident.id}"
    if not (accepted or incident.report.accepted):
        raise UsageError(f"{name} has not been accepted.")
    if accepted and not incident.is_open:
        raise UsageError(f"{name} is over, so there is nothing to accept.")
    if accepted and not can_accept(connection, incident):
        raise UsageError(
            f"{name} is a fault and not a change, so it cannot be accepted. "
            "Mute it with --silence 1d, or turn its rule off in a policy."
        )
    judgements.set_accepted(connection, incident.run, incident.extent.results, accepted=accepted)
    incident.report = replace(incident.report, accepted=accepted)
    incidents.save(connection, incident)


def silence(connection: Connection, incident: Incident, length: timedelta) -> Silence:
    """Silence the incident's run or, if it is operational, its one condition."""
    until, reason = connection.now + length, f"incident {incident.id}"
    return silences.add(connection, glob.escape(incident.key), until, reason)
