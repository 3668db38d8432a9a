"""Progress of a long job, as plain lines that a terminal, a log and a notebook all show."""

import sys
import time

import jax

_QUIET_SECONDS = 2.0


class Progress:
    """Call it with each step. It prints to stderr, only after a quiet spell and only in the first process."""

    def __init__(self, job: str):
        self._job = job
        self._start = self._last = time.perf_counter()

    def __call__(self, step: str) -> None:
        now = time.perf_counter()
        if now - self._last > _QUIET_SECONDS and jax.process_index() == 0:
            print(f"ampjax is {self._job}: {step} [{now - self._start:.0f} s]", file=sys.stderr, flush=True)
            self._last = now
