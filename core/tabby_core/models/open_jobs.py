"""What a model is busy with."""

import time

from tabby_core.api import EngineError, Output


class OpenJobs:
    def __init__(self) -> None:
        self.outputs: set[Output] = set()
        self.last_progress = time.monotonic()
        self.stalled = False

    @property
    def jobs(self) -> int:
        return len(self.outputs)

    def open(self) -> Output:
        if not self.outputs:
            self.last_progress = time.monotonic()
        output = Output()
        self.outputs.add(output)
        return output

    def close(self, output: Output) -> None:
        self.outputs.discard(output)
        output.cancel()

    def fail_if_silent(self, seconds: float) -> None:
        """A job may wait long for its turn, but not while the engine gives nothing to any job."""
        if self.outputs and time.monotonic() - self.last_progress > seconds:
            self.stalled = True
            for output in self.outputs:
                output.put(silence_error(seconds))


def silence_error(seconds: float) -> EngineError:
    return EngineError(
        f"the engine has given nothing for {seconds:g} s (limits.max_engine_silence_seconds)", status=504
    )
