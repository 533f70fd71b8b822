"""A child process that runs the functions it is sent, each under a deadline. Both ends of the pipe."""

import os
import pickle
import signal
import socket
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, NamedTuple, NoReturn, TypeVar, cast

T = TypeVar("T")

GRACE = 10.0  # seconds for a killed process to hand its contexts back: on hardware each takes a while
LOOKS = 8  # at a silent worker's slate, in one timeout

_slate: int | None = None


class Lost(Exception):
    """No answer came. `progress` is the last thing that the call put on its slate."""

    progress: Any = None


class Hung(Lost):
    pass


class Died(Lost):
    """A negative status is a signal."""

    def __init__(self, status: int | None, last_words: str) -> None:
        how = f"status {status}" if status is None or status >= 0 else signal.Signals(-status).name
        super().__init__(f"the process ended with {how}" + (f": {last_words}" if last_words else ""))
        # An exit, or SIGKILL for lack of host memory, is no fault of a GPU's.
        self.ours = status is None or status >= 0 or -status in (signal.SIGKILL, signal.SIGTERM)


class Channels(NamedTuple):
    """A worker's file descriptors."""

    pipe: int
    log: int  # its standard output and error
    slate: int  # where it notes its progress, which costs no message and outlives it


class Worker:
    """The parent's handle on one child."""

    def __init__(self, pid: int, channels: Channels, reap: Callable[[int], int | None]) -> None:
        self.pid = pid
        self.status: int | None = None
        self._pipe = Connection(channels.pipe)
        self._channels = channels
        self._reap = reap
        self._killed = False
        self._lock = threading.Lock()

    def call(self, function: Callable[..., T], *args: Any, timeout: float) -> T:
        """Return or raise what `function(*args)` does over there.

        The clock starts again whenever its slate changes: one that is getting on has not hung, however slow.
        """
        os.ftruncate(self._channels.slate, 0)
        try:
            self._pipe.send((function, args))
            if self._answers(timeout):
                returned, value = self._pipe.recv()
            else:
                returned, value = False, Hung(f"no answer in {timeout:g} s")
        except (EOFError, ConnectionError):
            self.end(0 if self._killed else GRACE)
            lines = _contents(self._channels.log).decode(errors="replace").strip().splitlines()
            returned, value = False, Died(self.status, lines[-1][:300] if lines else "")
        if returned:
            return cast(T, value)
        if isinstance(value, Lost):
            with suppress(EOFError, pickle.UnpicklingError):
                value.progress = pickle.loads(_contents(self._channels.slate))[1]
        raise value

    def _answers(self, timeout: float) -> bool:
        slate, unchanged = b"", 0
        while unchanged < LOOKS:
            if self._pipe.poll(timeout / LOOKS):
                return True
            before, slate = slate, _contents(self._channels.slate)
            unchanged = unchanged + 1 if slate == before else 0
        return False

    def kill(self) -> None:
        """From any thread. One that waits in `call` returns at once, even if the process will not die."""
        with self._lock, suppress(OSError):
            self._killed = True
            if self.status is None:  # until it is reaped, no other process can have its pid
                os.kill(self.pid, signal.SIGKILL)
            with socket.socket(fileno=os.dup(self._channels.pipe)) as pipe:
                pipe.shutdown(socket.SHUT_RD)

    def end(self, grace: float = GRACE) -> bool:
        """Kill the process. False if it outlives `grace` seconds, as one stuck in the driver does."""
        self.kill()
        deadline = time.monotonic() + grace
        while not self._reaped():
            if time.monotonic() > deadline:
                return False
            time.sleep(0.005)
        return True

    def _reaped(self) -> bool:
        with self._lock:
            if self.status is None:
                self.status = self._reap(self.pid)
            return self.status is not None

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        close(self._channels.log)
        close(self._channels.slate)


def note(progress: object) -> None:
    """In a worker: put this on the slate."""
    assert _slate is not None
    os.pwrite(_slate, pickle.dumps((time.monotonic_ns(), progress)), 0)


def serve(channels: Channels) -> NoReturn:
    global _slate
    _slate, parent = channels.slate, Connection(channels.pipe)
    try:
        while True:
            function, args = parent.recv()
            try:
                parent.send((True, function(*args)))
            except Exception as error:
                error.add_note(traceback.format_exc())
                parent.send((False, error))
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(os.EX_SOFTWARE)  # after a sticky error, the libraries' own clean-up only prints more errors


def _contents(file: int) -> bytes:
    return os.pread(file, os.fstat(file).st_size, 0)
