"""The text behind the labels of the probe's vectors."""

from collections.abc import Collection, Mapping

from screener.db import rows
from screener.db.database import Connection


def save(connection: Connection, texts: Mapping[str, str]) -> None:
    known = load(connection, texts.keys())
    new = ({"label": label, "text": text} for label, text in texts.items() if label not in known)
    rows.insert(connection, "passages", new)


def load(connection: Connection, labels: Collection[str]) -> dict[str, str]:
    query = "FROM passages WHERE label IN (SELECT unnest(?::VARCHAR[]))"
    return dict(connection.execute(query, [list(labels)]).fetchall())
