"""Reads text and YAML files, and words what is wrong with them."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml

from screener.core.errors import UsageError

ENCODING = "utf-8-sig"
MAX_DOCUMENT_BYTES = 1_000_000


@contextmanager
def explain_read_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except UnicodeDecodeError as error:
        raise UsageError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}. Check the path.") from error


def read_text(path: Path, limit: int = MAX_DOCUMENT_BYTES) -> str:
    with explain_read_errors(path):
        if (size := path.stat().st_size) > limit:
            raise UsageError(f"{path} is {size:,} bytes; the limit is {limit:,}. Shorten it.")
        return path.read_text(encoding=ENCODING)


def read_yaml(path: Path) -> Any:
    """The file's one document; None if it is empty."""
    try:
        return yaml.load(read_text(path), _StrictLoader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UsageError(f"{path}{line}: {error.problem}. Correct the YAML there.") from error
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not valid YAML: {error}") from error


class _StrictLoader(yaml.SafeLoader):
    """Refuses a repeated key, where PyYAML would silently drop the first value."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    problem = f"the key {key.value!r} appears twice"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)
