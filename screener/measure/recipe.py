"""What to measure. Two measurements of the same files under the same recipe are the same."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from screener.core.depth import Depth
from screener.core.errors import UsageError
from screener.measure.embeddings.domains import BUILT_IN_DOMAINS, TokenDomain, load_token_domain
from screener.measure.metrics import catalog, chat
from screener.measure.metrics.definition import Metric
from screener.measure.probe.reference import ReferenceText, load_reference


@dataclass(frozen=True)
class Recipe:
    """Holds content and not paths, so that it can travel to a worker on another machine."""

    depth: Depth
    token_domains: Mapping[str, TokenDomain] = field(default_factory=BUILT_IN_DOMAINS.copy)
    reference: Mapping[str, ReferenceText] = field(default_factory=dict)
    input_tensor: str | None = None
    output_tensor: str | None = None
    probe_tokens: int | None = None
    """Without it, the budget follows from the model's size."""
    generates: bool = False
    """Whether the probe has the model answer a few questions, in place of measuring it."""

    @classmethod
    def load(
        cls,
        depth: Depth,
        *,
        reference_text: Mapping[str, Path] | None = None,
        domain_tokens: Mapping[str, Path] | None = None,
        input_tensor: str | None = None,
        output_tensor: str | None = None,
        probe_tokens: int | None = None,
    ) -> "Recipe":
        """The built-in domains, with the user's files added to them or put in their place."""
        reference_text, domain_tokens = reference_text or {}, domain_tokens or {}
        for domain in (*reference_text, *domain_tokens):
            catalog.check_domain_name(domain)
        users = {domain: load_token_domain(path) for domain, path in domain_tokens.items()}
        wants_text = depth is Depth.PROBE or reference_text
        reference = load_reference(reference_text) if wants_text else {}
        if probe_tokens is not None and (type(probe_tokens) is not int or probe_tokens < 1):
            raise UsageError(
                f"The probe cannot read {probe_tokens!r} tokens. Give a count above 0."
            )
        domains = BUILT_IN_DOMAINS | users
        return cls(depth, domains, reference, input_tensor, output_tensor, probe_tokens)

    @cached_property
    def metrics(self) -> list[Metric]:
        pairs = [domain for domain, text in self.reference.items() if text.has_pairs]
        return catalog.expand(self.token_domains, self.reference or catalog.TEXT_DOMAINS, pairs)

    @cached_property
    def measured_metrics(self) -> list[Metric]:
        """Those that a result must either give or list as unchecked."""
        return [
            metric for metric in self.metrics if not (metric.logged or metric in chat.GENERATED)
        ]

    def check_domain(self, domain: str | None) -> None:
        known = sorted({*self.token_domains, *self.reference, *catalog.TEXT_DOMAINS})
        if domain is not None and domain not in known:
            raise UsageError(
                f"Unknown domain {domain!r}. Use one of {', '.join(known)}, or define it with "
                "reference text or domain tokens."
            )

    @cached_property
    def stages(self) -> dict[Depth, str]:
        """The passes that it takes, each with a digest of all that bears on that pass alone."""
        first = Depth.SAMPLE if self.depth is Depth.SAMPLE else Depth.EMBEDDINGS
        inputs = {
            first: {name: domain.digest for name, domain in self.token_domains.items()},
            Depth.WEIGHTS: {},
            Depth.PROBE: "answers"
            if self.generates
            else [
                {d: text.digest for d, text in self.reference.items()},
                self.probe_tokens,
            ],
        }
        versions: dict[Depth, dict[str, int]] = {depth: {} for depth in inputs}
        for metric in catalog.METRICS:
            if not metric.logged:
                versions.get(metric.depth, versions[first])[metric.name] = metric.version
        return {
            depth: digest_of(depth, given, versions[depth], self.input_tensor, self.output_tensor)
            for depth, given in inputs.items()
            if self.depth.reaches(depth)
        }

    @cached_property
    def digest(self) -> str:
        return digest_of(self.stages)


def digest_of(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]
