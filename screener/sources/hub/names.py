"""How a place on the Hub is spelled."""

import re

_NAME = r"\w[\w.-]{0,95}"
_REPO = re.compile(
    rf"hf://(?P<repo>{_NAME}(?:/{_NAME})?)(?:@(?P<ref>[^:]+))?(?::(?P<inside>.*))?", re.A
)
_PAGE = re.compile(
    rf"https://(?:huggingface|hf)\.co/(?P<repo>{_NAME}/{_NAME})"
    r"(?:/(?:tree|blob|resolve)/(?P<ref>[^/]+)(?:/(?P<inside>[^?]*))?)?/?(?:\?.*)?",
    re.A,
)
_PATH_LIKE = re.compile(
    r"[^@:]*(\.(safetensors|bin|pth?|ckpt)|(^|/)(checkpoint[-_]|global_step)\d+)", re.A
)


def parse_url(target: str) -> re.Match[str] | None:
    """The ``repo``, ``ref`` and ``inside`` of an hf:// address or a Hub page's."""
    return _PAGE.fullmatch(target) or _REPO.fullmatch(target)


def hub_only(target: str) -> str | None:
    """A spelling of it that is never looked for on this machine. None if it is only a path."""
    if parse_url(target):
        return target
    return url if parse_url(url := f"hf://{target}") and not _PATH_LIKE.fullmatch(target) else None
