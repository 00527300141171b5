"""Pauses training while the board's temperature exceeds the profile's threshold."""

import logging
import math
import time
from collections.abc import Callable
from pathlib import Path

from firmware_profiles.profile import Profile
from firmware_profiles.resources import FILESYSTEM_ROOT, get_available_bytes
from firmware_profiles.sensors import ThermalZone, find_thermal_zones, has_undervoltage

logger = logging.getLogger(__name__)

_CHECK_INTERVAL_S = 2.0
_POLL_INTERVAL_S = 0.5
_STUCK_SENSOR_TIMEOUT_S = 30.0
_MAX_PAUSE_S = 300.0
_THROTTLE_MARGIN_C = 3.0

Temperatures = dict[ThermalZone, float]


class ThermalGovernor:
    """Monitors temperature, supply voltage and memory. Tests inject `root`, `clock` and `sleep`."""

    def __init__(
        self,
        profile: Profile,
        *,
        root: Path = FILESYSTEM_ROOT,
        clock: Callable[[], float] = time.monotonic,
        sleep: Callable[[float], None] = time.sleep,
    ) -> None:
        self.profile = profile
        self._root, self._clock, self._sleep = root, clock, sleep
        self._pause_thresholds_c = {
            zone: self._compute_pause_threshold_c(zone) for zone in find_thermal_zones(profile.thermal_zones, root)
        }
        self._stuck_temperatures: Temperatures = {}
        self._next_check_at = -math.inf
        self._has_logged_undervoltage = False

    def read_temperature_c(self) -> float | None:
        """Return the maximum temperature of the profile's zones, excluding unreadable and stuck sensors."""
        return max(self._read_temperatures().values(), default=None)

    def is_hot(self) -> bool:
        return bool(self._find_hot_zones())

    def has_undervoltage(self) -> bool:
        return has_undervoltage(self._root)

    def get_available_bytes(self) -> int:
        """Return the bytes that training can still allocate under the profile's `memory_budget_mib`."""
        return get_available_bytes(self.profile.memory_budget_mib, self._root)

    def pause_if_hot(self, should_wait: Callable[[], bool] = lambda: True) -> None:
        """Block until a hot board has cooled, `should_wait()` returns False or `_MAX_PAUSE_S` has elapsed.

        Calls within `_CHECK_INTERVAL_S` of the previous check return immediately.
        """
        if self._clock() < self._next_check_at:
            return
        self._next_check_at = self._clock() + _CHECK_INTERVAL_S
        if not self._has_logged_undervoltage and self.has_undervoltage():
            self._has_logged_undervoltage = True
            logger.warning(
                "the supply voltage is too low, which throttles the board and can corrupt its SD card: "
                "use a power supply with a higher current rating"
            )
        if hot_zones := self._find_hot_zones():
            logger.warning("the board is at %.0f °C: pausing training until it cools", max(hot_zones.values()))
            self._wait_for_cooldown(hot_zones, should_wait)

    def _wait_for_cooldown(self, initial_temperatures: Temperatures, should_wait: Callable[[], bool]) -> None:
        started_at, unchanged_zones = self._clock(), initial_temperatures
        while hot_zones := self._find_hot_zones(self.profile.resume_at_c - self.profile.pause_at_c):
            elapsed_s = self._clock() - started_at
            unchanged_zones = {
                zone: temperature_c
                for zone, temperature_c in unchanged_zones.items()
                if hot_zones.get(zone) == temperature_c
            }
            if unchanged_zones and elapsed_s >= _STUCK_SENSOR_TIMEOUT_S:
                for zone, temperature_c in unchanged_zones.items():
                    logger.warning(
                        "sensor %s is stuck at %.0f °C: ignoring it until its value changes",
                        zone.zone_type,
                        temperature_c,
                    )
                self._stuck_temperatures |= unchanged_zones
                continue
            if elapsed_s >= _MAX_PAUSE_S:
                logger.warning(
                    "still %.0f °C after %.0f s: resuming training; add cooling", max(hot_zones.values()), elapsed_s
                )
                self._next_check_at = self._clock() + _MAX_PAUSE_S
                return
            if not should_wait():
                return
            self._sleep(_POLL_INTERVAL_S)
        logger.info("resuming training after %.0f s", self._clock() - started_at)

    def _compute_pause_threshold_c(self, zone: ThermalZone) -> float:
        throttle_temperature_c = zone.read_throttle_temperature_c()
        if throttle_temperature_c is None or throttle_temperature_c <= self.profile.resume_at_c:
            return self.profile.pause_at_c
        return min(self.profile.pause_at_c, throttle_temperature_c - _THROTTLE_MARGIN_C)

    def _find_hot_zones(self, threshold_offset_c: float = 0) -> Temperatures:
        return {
            zone: temperature_c
            for zone, temperature_c in self._read_temperatures().items()
            if temperature_c >= self._pause_thresholds_c[zone] + threshold_offset_c
        }

    def _read_temperatures(self) -> Temperatures:
        return {
            zone: temperature_c
            for zone in self._pause_thresholds_c
            if (temperature_c := zone.read_temperature_c()) is not None
            and temperature_c != self._stuck_temperatures.get(zone)
        }
