"""Limits one coroutine's share of the event loop's time."""

import asyncio
import time
import types
from collections.abc import Callable, Coroutine, Generator
from typing import Any

TIME_SLICE_SECONDS = 0.002
"""The CPU time after which a pause is due."""


class CpuThrottle:
    def __init__(self, max_share: float) -> None:
        self._max_share = max_share
        self._cpu_seconds = 0.0
        """The CPU time that the coroutine has used between its last pause and `_start_time`."""
        self._start_time = time.thread_time()

    @types.coroutine
    def run_measured(self, coroutine: Coroutine[Any, Any, None]) -> Generator[Any, Any]:
        """Await `coroutine`, and count the CPU time of each of its steps.

        `thread_time` around an `await` would include the tasks that run in the meantime.
        """
        resume: Callable[[Any], Any] = coroutine.send
        argument: Any = None
        while True:
            self._start_time = time.thread_time()
            try:
                future = resume(argument)
            except StopIteration:
                return
            self._cpu_seconds += time.thread_time() - self._start_time
            try:
                resume, argument = coroutine.send, (yield future)
            except BaseException as error:
                resume, argument = coroutine.throw, error

    async def pause_if_due(self) -> None:
        """Sleep if a time slice is used up. Only the measured coroutine may call this."""
        now = time.thread_time()
        if (cpu_seconds := self._cpu_seconds + now - self._start_time) >= TIME_SLICE_SECONDS:
            self._cpu_seconds, self._start_time = 0.0, now
            await asyncio.sleep(cpu_seconds / self._max_share - cpu_seconds)
