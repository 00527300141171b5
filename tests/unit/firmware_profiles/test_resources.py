import os

from firmware_profiles.resources import get_available_bytes, get_usable_thread_count
from tests.support.boards import write_files


def test_cgroup_limits_cap_thread_count_and_available_bytes(tmp_path, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8))
    write_files(tmp_path / "proc/self", cgroup="0::/fleet/device\n")
    write_files(tmp_path / "sys/fs/cgroup/fleet/device", **{"cpu.max": "max 100000", "memory.max": "max"})
    limits = {"cpu.max": "250000 100000", "memory.max": "9000", "memory.current": "5000"}
    write_files(tmp_path / "sys/fs/cgroup/fleet", **limits, **{"memory.stat": "active_file 100\ninactive_file 20\n"})
    assert [get_usable_thread_count(limit, tmp_path) for limit in (None, 2)] == [3, 2]
    assert get_available_bytes(None, tmp_path) == 4120
    assert get_available_bytes(1, tmp_path) == 0
