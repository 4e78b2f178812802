from pathlib import Path
from typing import Annotated

import typer


def init(
    path: Annotated[Path, typer.Argument(metavar="[FILE]")] = Path("screener.yaml"),
) -> None:
    """Write a commented config file for `screener watch`."""
    from importlib.resources import files

    from screener.core.errors import UsageError

    template = files("screener.daemon").joinpath("template.yaml").read_bytes()
    try:
        with path.open("xb") as config:
            config.write(template)
    except FileExistsError as error:
        raise UsageError(f"{path} already exists. Edit it, or name another file.") from error
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}. Name another file.") from error
    option = "" if path == Path("screener.yaml") else f" --config {path}"
    print(f"Wrote {path}. Say there what to watch, then run: screener watch{option}")
