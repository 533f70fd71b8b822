"""A child process that runs the functions it is sent, each under a deadline. Both ends of the pipe."""

import os
import signal
import socket
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import IO, Any, NoReturn, TypeVar

T = TypeVar("T")

GRACE = 10.0  # seconds for a killed process to hand its contexts back: on hardware each takes a while

_parent: Connection | None = None


class Hung(Exception):
    """The worker gave no answer in time."""


class Died(Exception):
    """The worker ended without an answer. A negative status is a signal."""

    def __init__(self, status: int | None, last_words: str) -> None:
        how = f"status {status}" if status is None or status >= 0 else signal.Signals(-status).name
        super().__init__(f"the process ended with {how}" + (f": {last_words}" if last_words else ""))
        # An exit, or SIGKILL for lack of host memory, is no fault of a GPU's.
        self.ours = status is None or status >= 0 or -status in (signal.SIGKILL, signal.SIGTERM)


class Worker:
    """The parent's handle on one child."""

    def __init__(self, pid: int, pipe: Connection, log: IO[bytes], reap: Callable[[int], int | None]) -> None:
        self.pid = pid
        self.status: int | None = None
        self._pipe = pipe
        self._log = log
        self._reap = reap
        self._killed = False
        self._lock = threading.Lock()

    def call(
        self, function: Callable[..., T], *args: Any, timeout: float, listen: Callable[[Any], None] = print
    ) -> T:
        """Return or raise what `function(*args)` does over there. `listen` gets whatever it `tell`s.

        The clock starts again at each word: a worker that is getting on has not hung, however slowly.
        """
        try:
            self._pipe.send((function, args))
            while self._pipe.poll(timeout):
                kind, value = self._pipe.recv()
                if kind != "told":
                    break
                listen(value)
            else:
                raise Hung(f"no answer in {timeout:g} s")
        except (EOFError, ConnectionError):
            self.end(0 if self._killed else GRACE)
            self._log.seek(0)
            lines = self._log.read().decode(errors="replace").strip().splitlines()
            raise Died(self.status, lines[-1][:300] if lines else "") from None
        if kind == "raised":
            raise value
        result: T = value
        return result

    def kill(self) -> None:
        """From any thread. One that waits in `call` returns at once, even if the process will not die."""
        with self._lock, suppress(OSError):
            self._killed = True
            with socket.socket(fileno=os.dup(self._pipe.fileno())) as pipe:
                pipe.shutdown(socket.SHUT_RD)
            if self.status is None:  # until it is reaped, no other process can have its pid
                os.kill(self.pid, signal.SIGKILL)

    def end(self, grace: float = GRACE) -> bool:
        """Kill the process. False if it outlives `grace` seconds, as one stuck in the driver does."""
        self.kill()
        deadline = time.monotonic() + grace
        while not self._reaped():
            if time.monotonic() > deadline:
                return False
            time.sleep(0.003)
        return True

    def _reaped(self) -> bool:
        with self._lock:
            if self.status is None:
                self.status = self._reap(self.pid)
            return self.status is not None

    def __del__(self) -> None:
        self._log.close()


def tell(news: object) -> None:
    """In a worker: send word ahead of the result, so that it outlives a hang or a crash."""
    assert _parent is not None
    _parent.send(("told", news))


def serve(parent: Connection) -> NoReturn:
    global _parent
    _parent = parent
    try:
        while True:
            function, args = parent.recv()
            try:
                parent.send(("returned", function(*args)))
            except Exception as error:
                error.add_note(traceback.format_exc())
                parent.send(("raised", error))
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(os.EX_SOFTWARE)  # after a sticky error, the libraries' own clean-up only prints more errors
