"""The connection to a running Ray cluster, for the `--ray` options."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager

from fedbn.errors import FedbnError, require_modules


@contextmanager
def connect_to_ray(address: str) -> Iterator[None]:
    """Connect with Ray's usage reports disabled. A Ray error inside the context is raised as `FedbnError`."""
    require_modules("ray", "ray")
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    import ray

    try:
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except (ConnectionError, ValueError, RuntimeError) as error:
        raise FedbnError(f"cannot connect to the Ray cluster at {address} ({error}): check --ray") from error
    try:
        yield
    except ray.exceptions.RayError as error:
        cause = str(error).strip().splitlines()[-1]
        raise FedbnError(f"a task failed on the Ray cluster ({cause}): install this release on every node") from error
    finally:
        ray.shutdown()
