"""The package's exceptions."""

from gpuadmit._values import DeviceStatus, Ending, Reason, Use, WaiterAhead


class Error(Exception):
    """The base of every exception that the package raises."""


class InvalidArgument(Error, ValueError):
    """An argument is wrong. The message names it."""


class NoDaemon(Error, ConnectionError):
    """No daemon answers. The message names the socket."""


class NotFound(Error):
    """The daemon has never heard of the grant."""


class PermissionDenied(Error):
    """Only another user, or an admin, may do that."""


class FailedPrecondition(Error):
    """The call cannot be made in the state that this process or its grant is in."""


class LimitReached(Error):
    """The daemon has its limit of connections or calls."""


class Refused(Error):
    """The daemon's answer is no. `devices` has each device's figures, `arithmetic` their text."""

    def __init__(
        self,
        message: str,
        reason: Reason,
        waiting_can_help: bool = False,
        devices: tuple[DeviceStatus, ...] = (),
        arithmetic: str = "",
        ending: Ending | None = None,
        waiter_ahead: WaiterAhead | None = None,
        would_recall: tuple[Use, ...] = (),
    ) -> None:
        # Pickling calls the constructor with these, and a process pool pickles what is raised.
        super().__init__(message, reason)
        self.message = message
        self.reason = reason
        self.waiting_can_help = waiting_can_help
        self.devices = devices
        self.arithmetic = arithmetic
        self.ending = ending
        self.waiter_ahead = waiter_ahead
        self.would_recall = would_recall

    def __str__(self) -> str:
        return f"{self.message}\n{self.arithmetic}".rstrip("\n")


def ending_from(error: Error) -> Ending:
    """For an error that shows a grant to be gone."""
    known = error.ending if isinstance(error, Refused) else None
    return known or Ending("UNKNOWN", str(error))
