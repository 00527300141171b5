import logging
import os
import signal

import pytest
import torch

from fedbn.cli import PACKAGE_LOGGERS
from tests.support.brokers import Mosquitto

collect_ignore = [] if "FEDBN_ARM_VENV" in os.environ else ["arm"]
# Outside tests/gpu, the expected values are computed on the CPU in float32.
if os.environ.get("FEDBN_TEST_GPU") != "1":
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    collect_ignore.append("gpu")


@pytest.fixture
def mosquitto(tmp_path):
    with Mosquitto(tmp_path / "mosquitto") as broker:
        yield broker


@pytest.fixture(autouse=True)
def seed_torch():
    """Make random weights and inputs reproducible: torch otherwise picks a new seed in each process."""
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def restore_logging_and_signals():
    """Undo the logger and SIGTERM setup of a command that ran in process, which would hide records from `caplog`."""
    sigterm_handler = signal.getsignal(signal.SIGTERM)
    yield
    signal.signal(signal.SIGTERM, sigterm_handler)
    for name in PACKAGE_LOGGERS:
        logger = logging.getLogger(name)
        logger.handlers, logger.propagate = [], True
        logger.setLevel(logging.NOTSET)
