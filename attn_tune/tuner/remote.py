"""Measuring on other machines, through TVM's RPC tracker and server.

A search runs the tracker, and holds one session with each worker for as long as both live. A session passes calls to
the worker's own measuring process, so a candidate's crash is an answer, and a broken session is the machine's fault.
TVM's tracker, server and client block without a time limit, so each runs in a process that can be killed.

A worker runs what it is sent. Its answers are JSON, so a search runs nothing of a worker's.
"""

import json
import multiprocessing
import os
import pickle
import platform
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from typing import Any, NamedTuple

from attn_tune.errors import AttnTuneError, InputError, WrongResultError
from attn_tune.measure.worker import Worker, WorkerLostError, end_with
from attn_tune.space.device import Peaks
from attn_tune.store.results import device_from_json
from attn_tune.targets import open_target
from attn_tune.targets.compiling import fingerprint
from attn_tune.text import printable
from attn_tune.tuner.fleet import START_SECONDS, Facts, Fleet, LocalStation, Station, StationLostError
from attn_tune.tuner.runner import DeviceBusyError

LOOPBACK = "127.0.0.1"
FIRST_PORT, PORTS = 9091, 64  # a worker takes the first free one
JOIN_SECONDS = 300.0  # that a search waits when it has no worker
NETWORK_SECONDS = 60.0
CALL, DESCRIBE = "attn_tune.call", "attn_tune.describe"
ERRORS: dict[str, type[AttnTuneError]] = {kind.__name__: kind for kind in (WrongResultError, DeviceBusyError)}

_session: Any  # of a client's process
_tracker: Any  # of a tracker's


class Address(NamedTuple):
    host: str
    port: int

    @classmethod
    def parse(cls, name: str, text: str) -> "Address":
        host, _, port = str(text).rpartition(":")
        if not (port.isascii() and port.isdecimal() and len(port) <= 5 and 0 < int(port) < 2**16):
            raise InputError(f"{name} is {text!r:.60}; it must be HOST:PORT, or a PORT on loopback")
        return cls(host.strip("[]") or LOOPBACK, int(port))

    def __str__(self) -> str:
        return f"{self.host}:{self.port}"


def _key(target_name: str) -> str:
    return f"attn-tune-{target_name}"


def _version(target_name: str) -> str:
    """A search compiles for its workers, host code included."""
    return f"{fingerprint(target_name)} on {platform.system()} {platform.machine()}"


class RemoteStation(Station):
    def __init__(self, name: str, client: Worker) -> None:
        super().__init__(name)
        self._client = client

    def _call(self, seconds: float, function: Callable[..., Any], *arguments: object) -> Any:
        request = pickle.dumps((seconds, function, *arguments))
        try:
            answer = json.loads(self._client.call(seconds + NETWORK_SECONDS, _send, request))
        except AttnTuneError as error:
            raise StationLostError(f"its connection failed ({str(error).strip().splitlines()[-1]})") from None
        if "error" not in answer:
            return answer["value"]
        if answer["kind"] == WorkerLostError.__name__:
            raise WorkerLostError(answer["error"], answer["timed_out"])
        raise ERRORS.get(answer["kind"], AttnTuneError)(answer["error"])

    def close(self) -> None:
        self._client.kill()


class RemoteFleet(Fleet):
    """The first worker decides the kind of device. Others may join and leave at any time."""

    def __init__(self, target_name: str, address: Address, say: Callable[[str], None]) -> None:
        super().__init__(say, JOIN_SECONDS)
        self._target_name, self._address, self._version = target_name, address, _version(target_name)
        self._processes: list[Worker] = []

    def __enter__(self) -> "RemoteFleet":
        try:
            self._start().call(START_SECONDS, _track, self._address)
            self.say(f"Waiting for workers: attn-tune worker --target {self._target_name} --rpc {self._address}")
            threading.Thread(target=self._recruit, daemon=True).start()
            if not self.has_station_within(JOIN_SECONDS):
                raise AttnTuneError(f"no {self._target_name} worker joined {self._address} in {JOIN_SECONDS:.0f} s")
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        super().__exit__()
        for process in self._processes:
            process.kill()

    def _start(self) -> Worker:
        with self._change:
            if self.closed:
                raise StationLostError("the search has ended")
            self._processes.append(Worker())
            return self._processes[-1]

    def _recruit(self) -> None:
        """A worker that is turned away keeps its session, so that the tracker does not offer it again."""
        with suppress(StationLostError):
            while client := self._start():
                try:
                    self._admit(client, json.loads(client.call(None, _connect, self._address, self._target_name)))
                except (AttnTuneError, ValueError, LookupError, TypeError) as error:
                    client.kill()
                    if not self.closed:
                        self.say(f"A worker could not join: {error}")
                        time.sleep(1)

    def _admit(self, client: Worker, about: dict[str, Any]) -> None:
        name, device = printable(str(about["name"])), device_from_json(about["device"])
        if about["version"] != self._version:
            self.say(f"Not using {name}: its kernels are version {about['version']!r}, and these {self._version!r}")
        elif hasattr(self, "facts") and device != self.facts.device:
            self.say(f"Not using {name}: it has {device.name!r}, and this search is on {self.facts.device.name!r}")
        else:
            if not hasattr(self, "facts"):
                self.facts = Facts(device, Peaks(*about["peaks"]), int(about["free_bytes"]), is_host=False)
            self.say(f"{name} joined")
            self.add(RemoteStation(name, client))


def _track(address: Address) -> None:
    from tvm.rpc.tracker import PopenTrackerServerState

    global _tracker
    try:
        _tracker = PopenTrackerServerState(address.host, address.port, address.port + 1, silent=True)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot listen on {address}: {error}") from None


def _connect(address: Address, target_name: str) -> str:
    from tvm import rpc

    global _session
    _session = rpc.connect_tracker(*address).request(_key(target_name))
    return str(_session.get_function(DESCRIBE)())


def _send(request: bytes) -> str:
    return str(_session.get_function(CALL)(request))


def serve(
    target_name: str | None, index: int, tracker: Address, listen: Address | None, say: Callable[[str], None]
) -> None:
    """Offers a device to one search after another, until it is interrupted."""
    facts = Facts.of(open_target(target_name, index))
    server = Worker()  # it forks for each session, which a process that has used a GPU cannot
    try:
        ports = range(listen.port, listen.port + 1) if listen else range(FIRST_PORT, FIRST_PORT + PORTS)
        place = server.call(START_SECONDS, _listen, facts, index, tracker, listen.host if listen else LOOPBACK, ports)
        say(f"Serving {facts.device.name} on {place}, for searches at {tracker}")
        server.call(None, _keep_listening, tracker, place, facts.device.target)
    finally:
        server.kill()


_server: Any  # of a server's process


def _listen(facts: Facts, index: int, tracker: Address, host: str, ports: range) -> Address:
    import tvm_ffi

    global _server
    target_name, server_id = facts.device.target, os.getpid()
    station = LocalStation(target_name, index)  # each session has a copy, which starts its own process

    def describe() -> str:
        end_with(server_id)
        name = f"{platform.node()}:{_server.port}"
        return json.dumps(asdict(facts) | {"name": name, "version": _version(target_name)})

    def call(request: bytes) -> str:
        try:
            return json.dumps({"value": station.call(*pickle.loads(request))})
        except AttnTuneError as error:
            timed_out = isinstance(error, WorkerLostError) and error.timed_out
            return json.dumps({"error": str(error), "kind": type(error).__name__, "timed_out": timed_out})

    tvm_ffi.register_global_func(DESCRIBE, describe)
    tvm_ffi.register_global_func(CALL, call)
    multiprocessing.set_start_method("fork")  # a session must inherit those two
    _server = _started(tracker, host, ports, target_name)
    return Address(host, _server.port)


def _started(tracker: Address, host: str, ports: range, target_name: str) -> Any:
    from tvm.rpc.server import PopenRPCServerState

    try:
        return PopenRPCServerState(host, ports.start, ports.stop, False, tuple(tracker), _key(target_name), silent=True)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot listen on {Address(host, ports.start)}: {error}") from None


def _keep_listening(tracker: Address, place: Address, target_name: str) -> None:
    """TVM's server gives up after a minute with no tracker, and after a session that was cut off."""
    global _server
    while True:
        _server.thread.join()
        _server.sock.close()
        time.sleep(1)
        _server = _started(tracker, place.host, range(place.port, place.port + 1), target_name)
