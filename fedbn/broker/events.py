"""The events that a `Connection` passes to its `on_event` callback."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Connected:
    """The broker accepted the connection and granted all subscriptions."""

    url: str


@dataclass(frozen=True)
class Disconnected:
    """A connection attempt failed, or an established connection was lost. `Connection` always retries."""

    reason: str  # one line, including the remedy
    is_permanent: bool = False  # needs a configuration change: a wrong password or CA, or a revoked certificate
    is_transient: bool = False  # expected to resolve without intervention, so `ConnectTimeout` does not apply


@dataclass(frozen=True)
class Received:
    topic: str
    payload: bytes


Event = Connected | Disconnected | Received
