"""Threads that exit does not wait for, since a dead disk may never let one go."""

import threading
from collections.abc import Callable
from concurrent.futures import Future


def start(work: Callable[[], None], name: str) -> Future[None]:
    outcome: Future[None] = Future()

    def run() -> None:
        try:
            work()
            outcome.set_result(None)
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, name=name, daemon=True).start()
    return outcome
