"""Runs a chat template, which is code from a checkpoint, in a process of its own.

Jinja's sandbox keeps a template from Python's objects, but lets it loop and allocate at will. The
kernel sets those limits. Only JSON crosses, and the process is given no secrets.
"""

import json
import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from screener.core.errors import TransientError
from screener.core.text import printable

# This limits CPU time, so that a busy machine fails no template. Real ones take under 0.3 s.
MAX_SECONDS = 5
MAX_BYTES = 1 << 30
MAX_CHARACTERS = 50_000
_TIMEOUT_SECONDS = 120
_SCRIPT = Path(__file__).with_name("renderer.py")
_INHERITED = ("HOME", "LD_LIBRARY_PATH", "PYTHONHOME", "PYTHONPATH", "PYTHONUSERBASE")


@dataclass(frozen=True)
class RenderFailure:
    reason: str
    final: bool = False
    """True if the template would fail for any other messages too."""
    refused: bool = False
    """True if it asks for another kind of input, as a translation model's does."""


def render(source: str, variables: Sequence[Mapping[str, Any]]) -> list[str | RenderFailure]:
    """Returns what the template writes for each set of variables."""
    limits = {"seconds": MAX_SECONDS, "bytes": MAX_BYTES, "characters": MAX_CHARACTERS}
    try:
        done = subprocess.run(
            [sys.executable, "-P", _SCRIPT],
            input=json.dumps({"source": source, "variables": variables, **limits}).encode(),
            capture_output=True,
            env={name: os.environ[name] for name in _INHERITED if name in os.environ},
            timeout=_TIMEOUT_SECONDS,
            process_group=0,  # The parent handles Ctrl-C.
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise TransientError(f"The chat template's sandbox did not run: {error}") from error
    if done.returncode == -signal.SIGXCPU:
        return [RenderFailure(f"it runs for over {MAX_SECONDS} s", final=True)] * len(variables)
    if done.returncode == -signal.SIGSEGV:
        return [RenderFailure("it is nested too deeply", final=True)] * len(variables)
    if done.returncode:  # This is not the template's fault, so it must not be stored as a result.
        last_line = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise TransientError(f"The chat template's sandbox ended ({done.returncode}). {last_line}")
    return [
        RenderFailure(printable(each["error"]).rstrip("."), refused=each.get("refused", False))
        if "error" in each
        else each["text"].encode(errors="replace").decode()
        for each in json.loads(done.stdout)
    ]
