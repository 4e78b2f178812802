"""Carries each example's domain past a data collator."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from screener.core.errors import UsageError

DOMAIN_COLUMN = "domain"


@dataclass(frozen=True)
class DomainCollator:
    """Many collators drop a column that they do not know, and the rest fail on one of names."""

    collate: Callable[[Any], Any]

    @property
    def tokenizer(self) -> Any:
        """Trainer saves its collator's tokenizer with each checkpoint."""
        return getattr(self.collate, "tokenizer", None)

    def __call__(self, examples: Sequence[Any]) -> Any:
        if not any(isinstance(each, Mapping) and DOMAIN_COLUMN in each for each in examples):
            return self.collate(examples)
        others = [dict(each) for each in examples]
        domains = [_numbers(each.pop(DOMAIN_COLUMN, None)) for each in others]
        lengths = [len(each.get("input_ids", ())) for each in others]
        batch = self.collate(others)
        if len(batch["input_ids"]) == len(examples) and all(d.ndim == 0 for d in domains):
            batch[DOMAIN_COLUMN] = torch.stack(domains)
            return batch
        # The sequences were packed into one, or each token has its own domain.
        by_token = torch.cat([d.expand(n) for d, n in zip(domains, lengths, strict=True)])
        text = batch.get("attention_mask", torch.ones_like(batch["input_ids"])) != 0
        if text.shape != batch["input_ids"].shape or text.sum() != len(by_token):
            raise UsageError(
                f"The collator cut or added tokens, so the {DOMAIN_COLUMN!r} column no longer "
                "matches them. Cut the examples beforehand, or pad them and give one domain each."
            )
        batch[DOMAIN_COLUMN] = by_token.new_zeros(text.shape).masked_scatter(text, by_token)
        return batch


def _numbers(domain: Any) -> torch.Tensor:
    if domain is None:
        raise UsageError(
            f"An example has no {DOMAIN_COLUMN!r}. Give each one a name or an integer."
        )
    if isinstance(domain, str):  # Python's own hash would differ between worker processes.
        domain = int.from_bytes(hashlib.blake2b(domain.encode(), digest_size=7).digest())
    return torch.as_tensor(domain, dtype=torch.long)
