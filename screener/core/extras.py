"""The one way to import a package that a plain install leaves out."""

import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from screener.core.errors import UsageError

# As in pyproject.toml. screener is on no index, so the advice names the packages and not the extra.
EXTRAS = {
    "buckets": ["obstore>=0.12", "botocore>=1.36"],
    "dask": ["dask[distributed]>=2025.1"],
    "mlflow": ["mlflow-skinny>=3.18"],
    "tensorboard": ["tensorboard>=2.20"],
    "wandb": ["wandb>=0.32"],
}


@contextmanager
def needs_extra(extra: str, purpose: str) -> Iterator[None]:
    """Wrap the imports. If one fails, the error gives the command that installs the extra."""
    packages = EXTRAS[extra]
    try:
        yield
    except ImportError as error:
        command = shlex.join([sys.executable, "-m", "pip", "install", *packages])
        raise UsageError(
            f"{purpose} needs the extra {extra!r} ({error}). Run: {command}"
        ) from error
