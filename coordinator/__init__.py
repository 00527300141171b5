"""The coordinator: rounds, aggregation, monitoring, provisioning and the embedded broker."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from coordinator.server import serve

__all__ = ["serve"]


def __getattr__(name: str) -> Any:
    if name == "serve":
        from coordinator.server import serve

        return serve
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
