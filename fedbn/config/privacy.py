"""The [privacy] table of a task file."""

from fedbn.config.differential_privacy import DifferentialPrivacyConfig


class PrivacyConfig(DifferentialPrivacyConfig):
    secure_aggregation: bool = True
