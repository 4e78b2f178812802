"""What one matrix is asked, and what it shows, whether it is read whole or sampled."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from screener.checkpoints.tensor import Tensor
from screener.measure.embeddings.sampling import Ids, RowSample
from screener.measure.geometry.estimates import CosineEstimates, Estimate


@dataclass(frozen=True)
class Request:
    matrix: Tensor
    has_token: NDArray[np.bool_]
    """For each row."""
    blocks: Ids
    """The rows to sample, [blocks, rows in each]."""
    is_head: bool
    """Only the head gets the centered metrics, which take a second pass."""
    domains: Mapping[str, list[int]] = field(default_factory=dict)

    @property
    def wanted_ids(self) -> Ids:
        members = [np.array(ids, np.int64) for ids in self.domains.values()]
        return np.unique(np.concatenate([self.blocks.ravel(), *members]))


@dataclass(frozen=True)
class Geometry:
    cosines: CosineEstimates | None = None
    """None when too few rows have a direction."""
    gaps: Mapping[str, Estimate] = field(default_factory=dict)


@dataclass(frozen=True)
class Survey:
    sample: RowSample
    rows_with_token: int
    norms: NDArray[np.float64]
    """Of each row that was read and has a token."""
    nonfinite_values: int
    raw: Geometry
    centered: Geometry
    sampled: bool
