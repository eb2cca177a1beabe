"""A process that runs functions for another, can be killed at any moment, and never outlives its parent.

multiprocessing is not used: its processes would run the caller's main script again.
"""

import os
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

from attn_tune.errors import AttnTuneError


class WorkerLostError(AttnTuneError):
    def __init__(self, message: str, timed_out: bool) -> None:
        super().__init__(message)
        self.timed_out = timed_out


class Worker:
    def __init__(self) -> None:
        mine, theirs = socket.socketpair()
        self._output = tempfile.TemporaryFile()  # noqa: SIM115
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(theirs.fileno()), str(os.getpid())],
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=self._output,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is for the parent to handle
                env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},  # idle BLAS threads would spin beside timed kernels
            )
        self._connection = Connection(mine.detach())

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def call[T](self, seconds: float | None, function: Callable[..., T], *arguments: Any) -> T:
        """Returns or raises what the function does. If it crashes or takes too long, the worker is gone."""
        try:
            self._connection.send((function, arguments))
            if not self._connection.poll(seconds):
                self.kill()
                raise WorkerLostError(f"no answer within {seconds:.0f} s", timed_out=True)
            error, result = self._connection.recv()
        except (EOFError, OSError):
            self.kill()
            self._output.seek(0)
            last_words = self._output.read()[-1000:].decode(errors="replace").strip()
            raise WorkerLostError(
                f"its process ended with status {self._process.returncode}. {last_words}", False
            ) from None
        if error:
            raise error
        return result

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()

    def __del__(self) -> None:
        self._output.close()


def end_with(parent: int) -> None:
    """Makes this process end when that one has."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def _serve(connection: Connection) -> None:
    while True:
        function, arguments = connection.recv()
        try:
            connection.send((None, function(*arguments)))
        except AttnTuneError as error:
            connection.send((error, None))
        except Exception as error:  # other libraries' errors may not pickle
            connection.send((AttnTuneError(f"{type(error).__name__}: {error}"), None))


if __name__ == "__main__":
    sys.modules["torch"] = None  # type: ignore[assignment]  # tvm_ffi would spend seconds importing it
    end_with(int(sys.argv[2]))
    _serve(Connection(int(sys.argv[1])))
