"""The federated client: data loading, training, the local store and the round protocol."""

import os
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from edge_client.client import join

# By default an idle OpenMP thread spins, which slows training severalfold whenever another process needs its core.
# The variable is read when torch is imported.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

__all__ = ["join"]


def __getattr__(name: str) -> Any:
    if name == "join":
        from edge_client.client import join

        return join
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
