"""What to measure. Two measurements of the same files under the same recipe are the same."""

import hashlib
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from screener.core.depth import Depth
from screener.core.errors import UsageError
from screener.core.location import Location
from screener.measure.embeddings.domains import BUILT_IN_DOMAINS, TokenDomain, load_token_domain
from screener.measure.exam.table import ABILITIES
from screener.measure.metrics import catalog
from screener.measure.metrics.definition import Metric
from screener.measure.metrics.line import line_reference
from screener.measure.probe.reference import ReferenceText, load_reference

_PROMPTS = 12  # They are answered as one batch, whose steps cost little more than one prompt's.


@dataclass(frozen=True)
class StageKind:
    depth: Depth
    """The depth of the metrics that it records."""
    inputs: Callable[["Recipe"], object]
    """The parts of a recipe that its result depends on. They go into its digest."""


@dataclass(frozen=True)
class Line:
    """The base from which the stage ``line`` starts, and the domain whose loss it follows."""

    base: Location
    fingerprint: str
    domain: str | None

    @property
    def reference(self) -> str:
        return line_reference(self.fingerprint, self.domain)


def _token_domains(recipe: "Recipe") -> object:
    return {name: domain.digest for name, domain in recipe.token_domains.items()}


def _text(recipe: "Recipe") -> object:
    texts = {name: text.digest for name, text in recipe.reference.items()}
    prompts = {name: text.digest for name, text in recipe.prompts.items()}
    return [texts, recipe.probe_tokens, recipe.abilities, recipe.generates and [prompts]]


STAGES = {
    "sample": StageKind(Depth.SAMPLE, _token_domains),
    "embeddings": StageKind(Depth.EMBEDDINGS, _token_domains),
    "weights": StageKind(Depth.WEIGHTS, lambda _: {}),
    "probe": StageKind(Depth.PROBE, _text),
    "answers": StageKind(Depth.PROBE, lambda _: "answers"),
    "line": StageKind(
        Depth.PROBE, lambda recipe: [recipe.line and recipe.line.reference, _text(recipe)]
    ),
}
"""Every stage, by name. ``stages.py`` has the function that runs each."""

PRESETS = {
    Depth.SAMPLE: ("sample",),
    Depth.EMBEDDINGS: ("embeddings",),
    Depth.WEIGHTS: ("embeddings", "weights"),
    Depth.PROBE: ("embeddings", "weights", "probe"),
}
"""The stages that each depth stands for."""


@dataclass(frozen=True)
class Recipe:
    """Holds content and not paths, so that it can travel to a worker on another machine."""

    depth: Depth
    token_domains: Mapping[str, TokenDomain] = field(default_factory=BUILT_IN_DOMAINS.copy)
    reference: Mapping[str, ReferenceText] = field(default_factory=dict)
    input_tensor: str | None = None
    output_tensor: str | None = None
    probe_tokens: int | None = None
    """Without it, the default budget holds."""
    abilities: tuple[str, ...] = tuple(ABILITIES)
    prompts: Mapping[str, ReferenceText] = field(default_factory=dict)
    """Those of the user's that the model is made to answer, by domain."""
    stage_names: tuple[str, ...] = ()
    """Without them, the stages are those of the depth."""
    line: Line | None = None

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
        texts = load_reference(reference_text) if wants_text else {}
        scored = {domain: text for domain, text in texts.items() if not text.is_bare}
        prompts = {d: t.first(_PROMPTS) for d, t in texts.items() if t.is_task and not t.is_choice}
        reference = load_reference({}) | scored if wants_text else {}
        if probe_tokens is not None and (type(probe_tokens) is not int or probe_tokens < 1):
            raise UsageError(
                f"The probe cannot read {probe_tokens!r} tokens. Give a count above 0."
            )
        domains = BUILT_IN_DOMAINS | users
        tensors = input_tensor, output_tensor
        return cls(depth, domains, reference, *tensors, probe_tokens, prompts=prompts)

    @cached_property
    def metrics(self) -> list[Metric]:
        tasks = {d: text for d, text in self.reference.items() if text.is_task} | {**self.prompts}
        return catalog.expand(self.token_domains, self.reference or catalog.TEXT_DOMAINS, tasks)

    @property
    def task(self) -> str | None:
        """The first of the user's domains that has a loss. Prose is every model's."""
        own = (d for d, text in self.reference.items() if not (text.built_in or text.is_choice))
        return next((domain for domain in own if domain != "prose"), None)

    @cached_property
    def measured_metrics(self) -> list[Metric]:
        """The metrics that a result must either give or list as unchecked."""
        return [m for m in self.metrics if not (m.logged or m.name in catalog.ON_DEMAND)]

    def check_domain(self, domain: str | None) -> None:
        known = sorted({*self.token_domains, *self.reference, *catalog.TEXT_DOMAINS})
        if domain is not None and domain not in known:
            raise UsageError(
                f"Unknown domain {domain!r}. Use one of {', '.join(known)}, or define it with "
                "reference text or domain tokens."
            )

    @property
    def probe_options(self) -> dict[str, object]:
        """The options of the probe's tasks ``score`` and ``compare``."""
        return {
            "reference": self.reference,
            "budget": self.probe_tokens,
            "abilities": self.abilities,
        }

    @property
    def generates(self) -> bool:
        """Whether answers follow the forward pass. A follow-up has no need of them again."""
        return not self.stage_names

    def only(self, *stage_names: str) -> "Recipe":
        """A recipe for these stages alone, to follow up on a checkpoint that has been measured."""
        return replace(self, stage_names=stage_names)

    @cached_property
    def stages(self) -> dict[str, str]:
        """Each stage's name, with a digest of all that bears on that stage alone."""
        names = self.stage_names or PRESETS[self.depth]
        return {name: self._digest_of(STAGES[name]) for name in names}

    def _digest_of(self, stage: StageKind) -> str:
        # A sample estimates the embeddings' metrics, so those two stages share their versions.
        shallow = (Depth.SAMPLE, Depth.EMBEDDINGS)
        depths = shallow if stage.depth in shallow else (stage.depth,)
        versions = {
            m.name: m.version for m in catalog.METRICS if m.depth in depths and not m.logged
        }
        tensors = self.input_tensor, self.output_tensor
        return digest_of(stage.depth, stage.inputs(self), versions, *tensors)

    @cached_property
    def digest(self) -> str:
        return digest_of(self.stages)


def digest_of(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]
