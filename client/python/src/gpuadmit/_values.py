"""What the daemon reports, as plain values. gpuadmit/v1/types.proto describes each field."""

from dataclasses import dataclass
from typing import Literal

Health = Literal["HEALTHY", "DRAINING", "UNKNOWN", "FAULTED"]
UseKind = Literal["GRANTED", "OVERRUN", "ORPHAN", "FOREIGN"]
RecallCause = Literal["WAITER", "TIME_LIMIT", "ASKED"]
Reason = Literal[
    "INSUFFICIENT_MEMORY",
    "NEVER_FITS",
    "NO_FREE_ATTEMPT",
    "NO_FREE_STREAMS",
    "QUEUED_AHEAD",
    "QUEUE_FULL",
    "WAIT_ELAPSED",
    "DEVICE_UNAVAILABLE",
    "QUOTA",
    "GRANT_ENDED",
    "CLOSING",
    "WOULD_DEADLOCK",
]
EndReason = Literal[
    "UNKNOWN",
    "RELEASED",
    "PROCESS_EXITED",
    "LEASE_EXPIRED",
    "DEVICE_FAULTED",
    "DEVICE_RESET",
    "REBOOTED",
    "ABANDONED",
    "CGROUP_REMOVED",
]


@dataclass(frozen=True)
class Ending:
    """Why a grant ended."""

    reason: EndReason
    message: str

    def __str__(self) -> str:
        return self.message


@dataclass(frozen=True)
class GrantDevice:
    """A grant's part of one device."""

    uuid: str
    device_ordinal: int
    lane: int
    device_health_generation: int
    visible_bytes: int


@dataclass(frozen=True)
class Use:
    """Bytes on one device, and who has them."""

    kind: UseKind
    bytes: int
    pid: int | None
    user: str
    name: str
    grant_id: str
    enforced: bool = False


@dataclass(frozen=True)
class Recall:
    """Asks a holder to give memory back: to free it, and then to shrink, release or exit."""

    keep_bytes: int  # 0: release the grant
    deadline: float  # on the clock of time.monotonic()
    waiter: Use  # whom it is for, or else the cause in words
    preempts: bool  # otherwise set_busy() declines it
    cause: RecallCause = "WAITER"


@dataclass(frozen=True)
class WaiterAhead:
    """The waiter that a request may not pass, and the grants that it waits for."""

    waiter: Use
    blocking_grants: tuple[Use, ...]
    steps_aside_in_ms: int | None


@dataclass(frozen=True)
class Shortfall:
    """An enforced holder for which the driver held more than its terms allow for."""

    holder: Use
    allocated_bytes: int
    driver_bytes: int


@dataclass(frozen=True)
class DeviceStatus:
    """The health and the arithmetic of one device."""

    uuid: str
    device_ordinal: int
    model_name: str | None
    health: Health
    cause: str
    device_health_generation: int
    capacity_bytes: int
    driver_bytes: int
    grantable_bytes: int
    granted_bytes: int
    used_bytes: int
    context_bytes: int
    own_context_bytes: int
    overrun_bytes: int
    orphan_bytes: int
    foreign_bytes: int
    held_back_bytes: int
    free_bytes: int
    unallocated_bytes: int
    kept_free_bytes: int
    available_bytes: int
    limited_by_free: bool
    free_attempts: int
    free_streams: int
    uses: tuple[Use, ...]
    blocked_bytes: int
    # A refusal does not have these.
    pod_bytes: int | None = None
    pod_grants: int | None = None
    driver_fixed_bytes: int | None = None
    mig_parent: str | None = None
    host_bytes: int | None = None
    unattributed_bytes: int | None = None
    shortfall: Shortfall | None = None
    fresh: bool | None = None
    exclusive: bool | None = None
    users: tuple[str, ...] = ()
    open_to_caller: bool | None = None
