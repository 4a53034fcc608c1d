"""An event loop with virtual time and no threads, so that a simulation is deterministic."""

import asyncio
import selectors

EXECUTOR_DELAY_SECONDS = 0.02


class _VirtualTimeSelector(selectors.SelectSelector):
    """Advances the virtual time by the timeout instead of blocking."""

    now = 0.0

    def select(self, timeout=None):
        assert timeout is not None, "deadlock: every task is blocked and no timer is scheduled"
        self.now += timeout
        return []


class VirtualTimeLoop(asyncio.SelectorEventLoop):
    def __init__(self):
        self._virtual_time_selector = _VirtualTimeSelector()
        super().__init__(self._virtual_time_selector)

    def time(self):
        return self._virtual_time_selector.now

    def block(self, seconds):
        """Advance the time as a callback does that runs for `seconds`."""
        self._virtual_time_selector.now += seconds

    def run_in_executor(self, executor, function, *arguments):
        """Call `function` on the loop, with delays in which other tasks run as with a thread."""

        async def call_with_delays():
            await asyncio.sleep(EXECUTOR_DELAY_SECONDS)
            result = function(*arguments)
            await asyncio.sleep(EXECUTOR_DELAY_SECONDS)
            return result

        return self.create_task(call_with_delays())
