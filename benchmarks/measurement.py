"""Measurement of time, memory, disk writes and network traffic."""

import contextlib
import gc
import platform
import re
import statistics
import time
import timeit
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from tests.support.processes import Process
from tests.support.tcp_proxy import TcpProxy


@dataclass
class ResourceUsage:
    peak_mib: float = 0.0
    written_bytes: int = 0
    cpu_s: float = 0.0


@dataclass
class RunMeasurement:
    """The measurements of one federated run. `duration_s` spans the first process's start to the last one's exit."""

    duration_s: float
    round_durations_s: list[float]
    coordinator_usage: ResourceUsage
    client_usages: list[ResourceUsage]
    bytes_per_client: float = 0.0  # upload plus download over the whole run, counted at the socket
    accuracies: dict[str, float] = field(default_factory=dict)
    first_round_bytes: float = 0.0  # message bytes per client in round 1, which includes the initial download

    @property
    def median_round_s(self) -> float:
        """Excludes round 1, which includes start-up and the initial download."""
        return statistics.median(self.round_durations_s[1:])

    @property
    def mean_client_peak_mib(self) -> float:
        return statistics.fmean(usage.peak_mib for usage in self.client_usages)


class ClientLinks:
    """The port through which each client reaches `server_port`.

    Unless `bytes_per_s` is None, each client gets a proxy that counts bytes and limits each direction to that rate.
    A rate of 0 means unlimited.
    """

    def __init__(
        self, stack: contextlib.ExitStack, server_port: int, client_count: int, bytes_per_s: float | None
    ) -> None:
        proxy_count = 0 if bytes_per_s is None else client_count
        self._proxies = [stack.enter_context(TcpProxy(server_port, bytes_per_s)) for _ in range(proxy_count)]
        self.ports = [proxy.port for proxy in self._proxies] or [server_port] * client_count

    def get_bytes_per_client(self) -> float:
        return sum(proxy.bytes_up + proxy.bytes_down for proxy in self._proxies) / len(self.ports)


def measure_seconds(
    function: Callable[[], object], repeat_count: int = 1, clock: Callable[[], float] = time.perf_counter
) -> float:
    """Return the minimum duration of `repeat_count` calls of `function`."""
    return min(timeit.repeat(function, setup=gc.enable, timer=clock, repeat=repeat_count, number=1))


def monitor_until_exit(processes: Sequence[Process]) -> list[ResourceUsage]:
    """Poll `processes` until all have exited successfully, and return the resource usage of each.

    Polling is needed because the peak that `wait4` reports for a child includes the parent's size at the fork.
    """
    usages = [ResourceUsage() for _ in processes]
    while any(process.is_running for process in processes):
        for process, usage in zip(processes, usages, strict=True):
            if process.child.poll():
                raise RuntimeError(f"{process.command} failed:\n{process.output[-3000:]}")
            with contextlib.suppress(OSError, psutil.Error):
                usage.peak_mib = read_peak_mib(process.child.pid)
                usage.cpu_s = sum(psutil.Process(process.child.pid).cpu_times()[:2])
                usage.written_bytes = psutil.Process(process.child.pid).io_counters().write_bytes
        time.sleep(0.1)
    for process in processes:
        process.assert_success()
    return usages


def read_peak_mib(pid: int) -> float:
    """Return the peak resident set size of process `pid`. Raises `OSError` if it has exited."""
    match = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
    if match is None:
        raise ProcessLookupError(f"process {pid} has exited")
    return int(match[1]) / 1024


def describe_machine() -> str:
    match = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return f"{psutil.cpu_count()} cores of {match[1] if match else platform.machine()}"
