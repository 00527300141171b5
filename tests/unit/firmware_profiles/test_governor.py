import math

import pytest

from firmware_profiles.detect import resolve_profile
from firmware_profiles.governor import ThermalGovernor
from tests.support.boards import write_files


class FakeBoard:
    """An Orin Nano, which pauses at 92 °C and resumes below 84 °C, with a clock that only `sleep` advances.

    `get_temperature_c(now)` drives zone 0. `constant_zones` maps other zone types to their sysfs values.
    """

    def __init__(self, root, get_temperature_c=None, **constant_zones):
        self.root, self.now, self._get_temperature_c = root, 0.0, get_temperature_c
        for index, (zone_type, millidegrees) in enumerate(constant_zones.items(), 1):
            write_files(self.get_zone_directory(index), type=zone_type.replace("_", "-"), temp=millidegrees)
        self.sleep(0)

    def get_zone_directory(self, index):
        return self.root / f"sys/class/thermal/thermal_zone{index}"

    def sleep(self, duration_s):
        self.now += duration_s
        if self._get_temperature_c:
            millidegrees = self._get_temperature_c(self.now) * 1000
            write_files(self.get_zone_directory(0), type="cpu-thermal\n", temp=f"{millidegrees:.0f}\n")

    def create_governor(self):
        profile = resolve_profile("jetson-orin-nano")
        return ThermalGovernor(profile, root=self.root, clock=lambda: self.now, sleep=self.sleep)


def test_governor_pauses_until_temperature_is_below_resume_threshold(tmp_path):
    board = FakeBoard(tmp_path, lambda now: 95 - now)
    board.create_governor().pause_if_hot()
    assert board.now == 11.5


def test_governor_lowers_pause_threshold_to_kernel_trip_point(tmp_path):
    board = FakeBoard(tmp_path, lambda now: 88)
    assert not board.create_governor().is_hot()
    write_files(board.get_zone_directory(0), trip_point_0_type="passive", trip_point_0_temp="90000")
    assert board.create_governor().is_hot()


def test_governor_pauses_only_once_when_sensor_is_stuck(tmp_path, caplog):
    board = FakeBoard(tmp_path, lambda now: 50, gpu_thermal="100000")
    governor = board.create_governor()
    for _ in range(10):
        governor.pause_if_hot()
        board.sleep(100)
    assert board.now == 1030
    assert governor.read_temperature_c() == 50
    assert caplog.text.count("stuck at 100") == 1


@pytest.mark.parametrize("zones", [{"gpu_thermal": "-256000"}, {"gpu_thermal": ""}, {"PMIC_Die": "100000"}])
def test_governor_ignores_invalid_unreadable_and_unlisted_zones(tmp_path, zones):
    board = FakeBoard(tmp_path, **zones)
    write_files(board.get_zone_directory(7), type="CPU-therm")
    board.create_governor().pause_if_hot()
    assert (board.now, board.create_governor().read_temperature_c()) == (0, None)


def test_governor_ends_pause_on_cancellation_or_timeout(tmp_path, caplog):
    board = FakeBoard(tmp_path, lambda now: 95 + math.sin(now))
    board.create_governor().pause_if_hot(lambda: board.now < 3)
    assert board.now == 3
    board.create_governor().pause_if_hot()
    assert board.now == 303
    assert "add cooling" in caplog.text


@pytest.mark.parametrize(
    ("directory", "files", "expects_warning"),
    [
        ("sys/class/hwmon/hwmon1", {"name": "rpi_volt\n", "in0_lcrit_alarm": "1\n"}, True),
        ("sys/class/hwmon/hwmon1", {"name": "rpi_volt\n", "in0_lcrit_alarm": "0\n"}, False),
        ("sys/devices/platform/soc/soc:firmware", {"get_throttled": "50005\n"}, True),
        ("sys/devices/platform/soc/soc:firmware", {"get_throttled": "50000\n"}, False),  # only the history bits
    ],
)
def test_governor_logs_undervoltage(tmp_path, caplog, directory, files, expects_warning):
    write_files(tmp_path / directory, **files)
    FakeBoard(tmp_path).create_governor().pause_if_hot()
    assert ("supply voltage" in caplog.text) == expects_warning
