"""Metrics that no stage measures, because they compare a checkpoint with its run or its base."""

from dataclasses import dataclass

from screener.core.depth import Depth
from screener.core.text import listed
from screener.measure.exam.table import ABILITIES


@dataclass(frozen=True)
class Derived:
    meaning: str
    depth: Depth
    """The shallowest depth that gives it."""
    needs_base: bool = True
    part: str | None = None
    """The part of the weights that it follows."""


FALL = "ability_fall"
_LEEWAYS = [f"{each.leeway:g} for {each.title}" for each in ABILITIES.values() if each.leeway != 1]
PARTS = {
    "body": "all matrices but the embeddings",
    "input_rows": "the input embeddings",
    "added_input_rows": "the added tokens' input rows",
    "added_rows_spread": "the differences among those added rows",
}
_MOVEMENTS = {
    "moved": "how far {} moved from the last sound checkpoint, relative to their size",
    "moved_per_step": "how far {} moved in each step since the last sound checkpoint",
    "turned": "the sine of the angle by which {} turned since then. Weight decay leaves it at 0",
    "moved_from_base": "how far {} lie from the base's, relative to their size",
    "turned_from_base": "the sine of the angle by which {} turned from the base's",
}
_SETTINGS = {
    "changed_settings": "settings that differ and may change the loss on prose",
    "changed_arithmetic": "settings that differ and are known to enter the arithmetic",
    "changed_structure": "settings that differ in the model's family, depth, experts or rope",
    "changed_tokenizer": "differences in how the tokenizer splits text",
    "changed_token_ids": "1 if tokens have other ids",
    "changed_ending": "differences that may keep a turn from ending",
    "changed_sampling": "generation settings that were changed to an extreme value",
    "changed_template": "1 if the chat template differs",
    "lost_rows": "1 if the embeddings have fewer rows than they had",
}
_TENSORS = {
    "equals_base": "1 if every tensor equals the base's",
    "saved_again": "1 if it equals a base that it does not name, and its side files are new",
    "changed_tensor_share": "share of the tensors that differ from the base's",
    "outlying_change": "the largest relative change of a tensor that moved far more than most",
    "rearranged_tensors": "tensors whose values changed places",
}
COPIES = {
    "duplicate": "1 if all the weights are another step's",
    "mixed_tensors": "tensors that are another step's",
}

METRICS = {
    **{
        f"{part}_{name}": Derived(meaning.format(words), Depth.WEIGHTS, "base" in name, part)
        for part, words in PARTS.items()
        for name, meaning in _MOVEMENTS.items()
    },
    **{name: Derived(meaning, Depth.SAMPLE) for name, meaning in _SETTINGS.items()},
    **{name: Derived(meaning, Depth.WEIGHTS) for name, meaning in _TENSORS.items()},
    **{name: Derived(meaning, Depth.WEIGHTS, False) for name, meaning in COPIES.items()},
    "loss_change_from_base": Derived("the largest relative change of any loss", Depth.PROBE),
    "changes_from_base": Derived(
        "settings and kinds of tensor that differ from the base's", Depth.SAMPLE
    ),
    FALL: Derived(
        "the largest real fall of an ability, as a share of its best. To give some abilities a bar "
        f"of their own, it is divided by {listed(_LEEWAYS)}",
        Depth.PROBE,
        False,
    ),
    "skill_fall": Derived(
        "the same, less the abilities that are a matter of style", Depth.PROBE, False
    ),
    "fallen_abilities": Derived("how many abilities fell about as far as any", Depth.PROBE, False),
    "ability_suspects": Derived(
        "fallen or missing abilities with causes of their own", Depth.PROBE, False
    ),
    "ability_change_from_base": Derived("the largest change of any ability's score", Depth.PROBE),
    "unkept_promises": Derived(
        "abilities that its own files promise, and it lacks", Depth.PROBE, False
    ),
    "layer_departure": Derived(
        "the most that a layer has departed from its history, where 1 is the bar",
        Depth.PROBE,
        False,
    ),
    "head_growth": Derived(
        "growth of the head's rows, over what the run's age explains", Depth.SAMPLE, False
    ),
    "script_drift": Derived(
        "relative move of the head's rows for the script or domain that moved most", Depth.WEIGHTS
    ),
    "usual_drift": Derived("the same for Latin words", Depth.WEIGHTS),
    "new_rows_apart": Derived("how far the rows of new tokens have come apart", Depth.PROBE),
}
