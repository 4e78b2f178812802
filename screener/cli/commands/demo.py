from pathlib import Path
from typing import Annotated

from typer import Option

from screener.core.settings import expand_home


def demo(
    folder: Annotated[
        Path, Option("--dir", metavar="PATH", help="Where the run and its results go.")
    ] = Path("screener-demo"),
    model: Annotated[
        str, Option(metavar="REPO|PATH", help="The small model to tune.")
    ] = "distilbert/distilgpt2",
) -> None:
    """Watch a short real tune lose an ability while its training loss falls."""
    from screener.demo.tour import give_tour

    local = expand_home(model)
    give_tour(str(local.resolve()) if local.exists() else model, expand_home(folder))
