"""Adds the push-away loss to transformers' Trainer."""

import warnings
from typing import Any

from transformers import Trainer

from screener.core.errors import UsageError
from screener.training.domains import DOMAIN_COLUMN, DomainCollator
from screener.training.push_away import push_away_loss


class PushAwayTrainer(Trainer):
    """Trains on the usual loss plus ``push_away_weight`` times that of the final hidden states.

    If the examples have a ``domain`` column, only pairs from different domains count. To add it
    to another trainer, inherit from both: ``class Mine(PushAwayTrainer, SFTTrainer)``.
    """

    def __init__(self, *args: Any, push_away_weight: float = 0.01, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.push_away_weight = push_away_weight
        self.data_collator: Any = DomainCollator(self.data_collator)

    def compute_loss(
        self,
        model: Any,
        inputs: dict[str, Any],
        return_outputs: bool = False,
        num_items_in_batch: Any = None,
    ) -> Any:
        inputs = dict(inputs)
        domains = inputs.pop(DOMAIN_COLUMN, None)
        if not model.training:  # The evaluation loss stays comparable with other runs'.
            return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)
        if domains is not None and domains.shape == (1,):
            warnings.warn(
                "A batch of one sequence has no pair of domains to push apart.", stacklevel=1
            )

        mask = inputs.get("attention_mask")
        inputs["output_hidden_states"] = True
        loss, outputs = super().compute_loss(model, inputs, True, num_items_in_batch)
        push = self.push_away_weight * push_away_loss(_final_states(outputs, inputs), mask, domains)
        if self._loss_is_a_share_of_the_step(num_items_in_batch):
            push = push / self.current_gradient_accumulation_steps
        return (loss + push, outputs) if return_outputs else loss + push

    def _loss_is_a_share_of_the_step(self, num_items_in_batch: Any) -> bool:
        """Then Trainer sums the accumulated batches' losses; otherwise it averages them."""
        declared = getattr(self, "loss_is_scaled_for_ga", None)
        if declared is not None:
            return bool(declared)
        counts_tokens = self.model_accepts_loss_kwargs and num_items_in_batch is not None
        return counts_tokens or self.compute_loss_func is not None

    def _set_signature_columns_if_needed(self) -> None:
        """Trainer drops every column that the model does not take."""
        super()._set_signature_columns_if_needed()
        if self._signature_columns and DOMAIN_COLUMN not in self._signature_columns:
            self._signature_columns.append(DOMAIN_COLUMN)


def _final_states(outputs: Any, inputs: dict[str, Any]) -> Any:
    if not (layers := getattr(outputs, "hidden_states", None)):
        raise UsageError(
            "The model gave no hidden_states. PushAwayTrainer needs a decoder-only model; for "
            "another, call push_away_loss in your own compute_loss."
        )
    # Prompt tuning puts states of its own before the text's.
    return layers[-1][:, -inputs["input_ids"].shape[1] :] if "input_ids" in inputs else layers[-1]
