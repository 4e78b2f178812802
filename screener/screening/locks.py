"""Lets one thread at a time work on each thing."""

import threading
from _thread import RLock
from weakref import WeakValueDictionary


class Locks:
    def __init__(self) -> None:
        self._held: WeakValueDictionary[object, RLock] = WeakValueDictionary()
        self._making = threading.Lock()

    def on(self, *key: str) -> RLock:
        with self._making:
            return self._held.setdefault(key, threading.RLock())
