"""A probe worker takes seconds to import torch, so each command hands its own to the next."""

from screener.measure.probe.prober import Prober

_idle = {}


class WarmProber(Prober):
    def __init__(self, resources):
        super().__init__(resources)
        self._worker = _idle.pop(resources, None)

    def close(self):
        if self._turn.acquire(blocking=False):  # One that is at work is ended, as usual.
            if self._worker:
                stop_idle_workers()
                _idle[self._resources], self._worker = self._worker, None
            self._turn.release()
        super().close()


def stop_idle_workers():
    while _idle:
        _idle.popitem()[1].stop()
