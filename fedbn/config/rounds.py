"""The [rounds] table of a task file."""

from pydantic import Field, model_validator

from fedbn.config.base import ConfigSection
from fedbn.limits import MAX_CLIENTS


class RoundsConfig(ConfigSection):
    count: int = Field(30, ge=1, le=1_000_000)
    min_clients: int = Field(2, ge=1, le=MAX_CLIENTS)
    clients_per_round: int | None = Field(None, ge=1, le=MAX_CLIENTS)
    deadline_s: float = Field(3600, gt=0)
    silence_s: float = Field(20, ge=1)  # the liveness timeout of a client
    max_samples: int | None = Field(None, ge=1)
    early_stopping_rounds: int | None = Field(None, ge=1)
    retrain_fraction: float = Field(0.1, gt=0, le=1)
    retrain_count: int | None = Field(None, ge=0, le=1_000_000)  # None means `count`

    @model_validator(mode="after")
    def _validate_quorum(self) -> "RoundsConfig":
        if self.clients_per_round is not None and self.clients_per_round < self.min_clients:
            raise ValueError(
                f"clients_per_round must be at least min_clients ({self.min_clients}), not {self.clients_per_round}"
            )
        return self
