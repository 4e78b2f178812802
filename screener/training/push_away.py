"""The auxiliary loss of arXiv 2506.24106, which spreads hidden states apart."""

import torch
from torch import Tensor

from screener.core.errors import UsageError


def push_away_loss(
    states: Tensor, mask: Tensor | None = None, domains: Tensor | None = None
) -> Tensor:
    """Minus the mean cosine distance over all pairs of states, in O(N·d) time and memory.

    ``states`` is [N, d] or [batch, length, d]. ``mask`` is non-zero for the states that count.
    With ``domains``, an integer for each state or each sequence, only pairs from different domains
    count. With no pair at all, the loss and its gradient are zero.
    """
    if states.ndim not in (2, 3):
        raise UsageError(
            f"states has shape {list(states.shape)}. Give [N, d] or [batch, length, d]."
        )
    kept = states.flatten(0, -2)
    chosen = slice(None) if mask is None else _per_state("mask", mask, states) != 0
    # Half precision cannot hold a sum of thousands of unit vectors.
    kept = kept[chosen].to(torch.promote_types(states.dtype, torch.float32))
    units = torch.nn.functional.normalize(kept, dim=1)

    # Over ordered pairs, Σcos = |Σu|². The same sum inside each group is then taken out.
    if domains is None:
        inside, pairs_inside = units.square().sum(), len(units)
    else:
        labels = _per_state("domains", domains, states)[chosen]
        _, groups, sizes = labels.unique(return_inverse=True, return_counts=True)
        sums = units.new_zeros(len(sizes), units.shape[1]).index_add(0, groups, units)
        inside, pairs_inside = sums.square().sum(), int(sizes.square().sum())
    pairs = len(units) ** 2 - pairs_inside
    if not pairs:
        return units.sum() * 0
    return (units.sum(dim=0).square().sum() - inside) / pairs - 1


def _per_state(name: str, values: Tensor, states: Tensor) -> Tensor:
    shape = states.shape[:-1]
    values = torch.as_tensor(values, device=states.device)
    if values.shape not in (shape, shape[:1]):
        raise UsageError(
            f"{name} has shape {list(values.shape)}, and states {list(states.shape)}. "
            "Give one value for each state or each sequence."
        )
    return (values if values.shape == shape else values[:, None].expand(shape)).flatten()
