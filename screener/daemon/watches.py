"""A watch entry, with its files read and checked."""

import json
from dataclasses import dataclass
from datetime import timedelta

from screener.alerts.routing import Route
from screener.daemon.config import Entry
from screener.judge.rules.policy import load_policy
from screener.measure.recipe import Recipe
from screener.screening.judging import Criteria

# A writer pauses while it gathers the next shard, and for longer the larger the model. Judgement,
# not measurement: 10 s a GB is the pace of a slow network disk.
_SETTLE, _SETTLE_PER_GB = timedelta(seconds=20), timedelta(seconds=10)
_LONGEST_SETTLE = timedelta(minutes=10)


@dataclass(frozen=True)
class Watch:
    key: str
    entry: Entry
    recipe: Recipe
    criteria: Criteria
    route: Route

    @classmethod
    def load(cls, entry: Entry) -> "Watch":
        recipe = Recipe.load(
            entry.depth,
            reference_text=entry.reference_text,
            domain_tokens=entry.domain_tokens,
            input_tensor=entry.input_tensor,
            output_tensor=entry.output_tensor,
        )
        recipe.check_domain(entry.domain)
        criteria = Criteria(load_policy(entry.policy, entry.params), entry.domain)
        route = Route(entry.name, entry.channel, entry.min_severity)
        return cls(entry.key, entry, recipe, criteria, route)

    @property
    def settings(self) -> str:
        """When these change, all that the source holds is listed and judged again."""
        entry = self.entry
        listed = [entry.branches, entry.max_size]
        return json.dumps([self.recipe.digest, entry.base, entry.domain, *listed])

    def settle_time(self, size_bytes: int) -> timedelta:
        by_size = min(_SETTLE + _SETTLE_PER_GB * (size_bytes / 1e9), _LONGEST_SETTLE)
        return self.entry.settle or by_size
