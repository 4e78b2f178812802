"""The loopback Hub with buckets, as huggingface_hub's client and its comments describe them."""

import re
from datetime import UTC, datetime

from tests.support.hub import FakeHub, Reply

_ROUTE = re.compile(r"(?:/api)?/buckets/([^/]+/[^/]+)/(tree|resolve)/?(.*)")


class HubWithBuckets(FakeHub):
    def __init__(self, **options):
        super().__init__(**options)
        self.buckets = {}

    def upload(self, bucket, files):
        now = datetime.now(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")
        held = self.buckets.setdefault(bucket, {})
        held |= {key: (self._store(content), now) for key, content in files.items()}

    def _serve(self, request, parts, target):
        if not (route := _ROUTE.fullmatch(request.path)):
            return super()._serve(request, parts, target)
        bucket, action, key = route.groups()
        if bucket not in self.buckets:
            return Reply(404, {"X-Error-Code": "RepoNotFound"})
        held = self.buckets[bucket]
        if action == "tree":
            return self._page(request, _tree(held, key, request.query["recursive"] == ["true"]))
        if key not in held:
            return Reply(404, {"X-Error-Code": "EntryNotFound"})
        digest = held[key][0].sha256
        where = f"http://localhost:{self._port}/cdn/{digest}?Signature={self._signature}"
        return Reply(302, {"Location": where, "X-Xet-Hash": digest})


def _tree(held, prefix, recursive):
    """A prefix is matched by its letters: ``logs`` also gives what lies in ``logs_old``."""
    entries = {}
    for key, (blob, at) in sorted(held.items()):
        if not key.startswith(prefix):
            continue
        if recursive or (cut := key.find("/", len(prefix) + 1)) < 0:
            entries[key] = {"type": "file", "size": len(blob.content), "xetHash": blob.sha256}
            entries[key]["uploadedAt"] = at
        else:
            entries[key[:cut]] = {"type": "directory"}
    return [entry | {"path": path} for path, entry in entries.items()]
