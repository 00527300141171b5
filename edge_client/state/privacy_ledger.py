"""The privacy cost of every update that a client has released, across all of its runs."""

from collections.abc import Callable
from pathlib import Path

import msgspec

from fedbn.errors import PrivacyError
from fedbn.privacy.mechanisms import SampledGaussian
from fedbn.storage.atomic import atomic_write, make_directory, write_private_file


class PrivacyCharge(msgspec.Struct, frozen=True):
    """The cost of one update. The field names are part of the store and ledger formats."""

    charge_id: str
    run_id: str
    mechanism: SampledGaussian
    step_count: int


class PrivacyLedger:
    """A JSON list of charges in the file `path`, or in memory if `path` is None."""

    def __init__(self, path: Path | None = None) -> None:
        self.path = path
        self._memory_charges: list[PrivacyCharge] = []

    def read_charges(self) -> list[PrivacyCharge]:
        if self.path is None or not self.path.exists():
            return list(self._memory_charges)
        try:
            return msgspec.json.decode(self.path.read_bytes(), type=list[PrivacyCharge])
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise PrivacyError(
                f"the privacy ledger {self.path} is corrupt ({error}), so the spent epsilon is unknown: restore it "
                "from a backup, or delete it to count from zero"
            ) from error

    def add_charge(self, charge: PrivacyCharge, validate_charges: Callable[[list[PrivacyCharge]], None]) -> None:
        """Durably append `charge`, unless it is present or `validate_charges` raises for the resulting list."""
        if self.path is None:
            if charge not in self._memory_charges:
                validate_charges([*self._memory_charges, charge])
                self._memory_charges.append(charge)
            return
        from filelock import FileLock

        make_directory(self.path.parent)
        with FileLock(f"{self.path}.mutex"):  # one client may take part in several runs at once
            if charge not in (charges := self.read_charges()):
                validate_charges([*charges, charge])
                with atomic_write(self.path) as temporary_path:
                    write_private_file(temporary_path, msgspec.json.encode([*charges, charge]))
