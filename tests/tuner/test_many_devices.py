"""Several devices in one machine, and workers on loopback."""

import socket
import subprocess
import sys
import threading
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from types import SimpleNamespace

import psutil
import pytest
from runtime.examples import DECODE, GPU, PEAKS, cli, workload_file
from tuner.small import LAUNCH, PATIENCE, has_ended, stored, wait_until, write_space

import attn_tune as at
from attn_tune.errors import WrongResultError
from attn_tune.measure.worker import WorkerLostError
from attn_tune.tuner import fleet, remote, runner
from attn_tune.tuner.fleet import Fleet, StationLostError
from attn_tune.tuner.remote import Address, RemoteFleet, RemoteStation


@pytest.fixture
def gpus(monkeypatch):
    """Two alike, and a third that is not."""
    devices = [GPU, GPU, replace(GPU, name="Another GPU")]

    def open_target(name, index):
        about = {"device": devices[index], "is_host": False}
        return SimpleNamespace(**about, peaks=lambda: PEAKS, memory_bytes=lambda: 10**9 >> index)

    monkeypatch.setattr(fleet, "open_target", open_target)


def test_each_device_takes_jobs_and_a_lost_ones_go_to_the_other(gpus):
    both = threading.Barrier(2, timeout=PATIENCE)

    def meet(station):
        both.wait()
        if station.name == "cuda device 1":
            raise StationLostError("it is gone")
        return station.name

    def once(station):
        return station.name if started.count(station) else started.append(station) or meet(station)

    news, started = [], []
    with Fleet.local("cuda", [0, 1], news.append) as pair:
        assert pair.facts.free_bytes == 10**9 // 2
        outcomes = [pair.submit(once) for _ in range(2)]
        assert [outcome.result(PATIENCE) for outcome in outcomes] == ["cuda device 0"] * 2
        wait_until(lambda: news)
    assert news == ["Giving up cuda device 1: it is gone"]


def test_devices_must_be_alike(gpus):
    with pytest.raises(at.InputError, match="device 2 is Another GPU"):
        Fleet.local("cuda", [0, 2], print)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("search --target cpu --device 0,1", "the CPU is one device"),
        ("search --target cpu --device 0,0", "different numbers"),
        ("search --target cpu --device 0,x", "not a valid integer"),
        ("search --target cpu --device -1", "number is -1"),
        ("search --target cpu --rpc 70000", "must be HOST:PORT"),
        ("search --target cpu --rpc 9190 --device 0", "takes no devices"),
        ("search --rpc 9190", "needs the workers' target"),
        ("worker --rpc localhost", "must be HOST:PORT"),
    ],
)
def test_a_bad_place_is_refused(arguments, cause):
    assert cause in cli(*arguments.split(), status=2).stderr


def free_port():
    with socket.create_server((remote.LOOPBACK, 0)) as probe:
        return probe.getsockname()[1]


def test_a_port_in_use_is_refused():
    with socket.create_server((remote.LOOPBACK, 0)) as taken, pytest.raises(at.InputError, match="cannot listen"):
        at.search([DECODE], "cpu", rpc=str(taken.getsockname()[1]))


@pytest.mark.parametrize("difference", [{"version": "older"}, {"device": vars(replace(GPU, name="Another GPU"))}])
def test_an_unlike_worker_is_turned_away(difference):
    news, client = [], SimpleNamespace(kill=int)
    pool = RemoteFleet("llvm", Address.parse("rpc", "9190"), news.append)
    about = {"name": "first", "device": vars(replace(GPU)), "peaks": PEAKS, "free_bytes": 1}
    for more in ({}, difference | {"name": "second"}):
        pool._admit(client, about | {"version": remote._version("llvm")} | more)
    pool.__exit__()
    assert len(pool) == 1 and news[1].startswith("Not using second")


@pytest.fixture
def start_worker():
    workers = []

    def start(tracker_port):
        command = ["worker", "--target", "cpu", "--rpc", str(tracker_port), "--listen", str(free_port())]
        workers.append(psutil.Popen([sys.executable, "-P", "-c", LAUNCH, *command], stderr=subprocess.DEVNULL))
        workers[-1].port = command[-1]
        return workers[-1]

    yield start
    for worker in workers:
        with suppress(psutil.NoSuchProcess):
            worker.kill()
        worker.wait()


def listening(processes):
    sockets = (x for process in processes if not has_ended(process) for x in process.net_connections())
    return {x.laddr.ip for x in sockets if x.status == psutil.CONN_LISTEN}


def test_two_workers_share_a_search_and_one_is_killed(tmp_path, monkeypatch, start_worker):
    port, space = free_port(), write_space(tmp_path, range(1, 12))
    doomed, survivor = start_worker(port), start_worker(port)
    done, orphans, addresses, call = Counter(), [], set(), RemoteStation._call
    doomed_has_worked = threading.Event()

    def counting(station, seconds, function, *given):
        is_doomed = station.name.endswith(f":{doomed.port}")
        if function is runner.trial and not is_doomed:
            assert doomed_has_worked.wait(PATIENCE)
        if function is runner.trial and is_doomed and done[True] == 2:
            addresses.update(listening(psutil.Process().children(recursive=True)))
            orphans.extend(doomed.children(recursive=True))
            doomed.kill()
            wait_until(lambda: all(map(has_ended, orphans)))
            doomed_has_worked.set()
        result = call(station, seconds, function, *given)
        done[is_doomed] += function is runner.trial
        return result

    monkeypatch.setattr(RemoteStation, "_call", counting)
    monkeypatch.setattr("attn_tune.tuner.task.Task.starting_points", lambda task, _: [task.default, *task.candidates])
    result = cli(
        "search", "--target", "cpu", "--workloads", workload_file(tmp_path, DECODE), "--space", space, "--rpc", port
    )

    assert done == {True: 2, False: 10} and len(set(stored())) == len(stored()) == 12
    assert all(status == "ok" for _, status in stored())
    assert "Giving up" in result.stderr and at.Dispatcher().lookup(DECODE, "cpu").kind == "exact"
    assert orphans and addresses == {remote.LOOPBACK}

    # The survivor serves the next search, and a candidate's fault there is no loss of the worker.
    with RemoteFleet("llvm", Address.parse("rpc", str(port)), print) as pool:
        with pytest.raises(WorkerLostError, match="its process ended"):
            pool.submit(lambda station: station.call(PATIENCE, sys.exit, 3)).result(PATIENCE)
        with pytest.raises(WrongResultError, match="off"):
            wrong = "from attn_tune import WrongResultError; raise WrongResultError('off')"
            pool.submit(lambda station: station.call(PATIENCE, exec, wrong)).result(PATIENCE)
        assert len(pool) == 1 and survivor.poll() is None
