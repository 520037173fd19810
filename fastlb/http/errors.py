"""What can be wrong with a message or a connection."""

RETRY_AFTER = b"retry-after: 1\r\n"


class HttpError(Exception):
    """A request that is refused, with the status and the words to refuse it with."""

    def __init__(self, status: int, message: str, headers: bytes = b"", code: str = "") -> None:
        super().__init__(message)
        self.code = code  # If this is set, the body has it as its `code`, in place of the status.
        self.status = status
        self.message = message
        self.headers = headers


class ShutdownError(HttpError):
    """A request that is refused or cut short because the router stops."""

    def __init__(self) -> None:
        super().__init__(503, "The router is shutting down.")


class ProtocolError(HttpError):
    """A client that speaks another protocol. It cannot read the refusal, so the log must name the cause too."""

    def __init__(self, message: str) -> None:
        super().__init__(400, message)


class FramingError(Exception):
    """Bytes that are not HTTP/1.1, or a message that ends too early."""


class ConnectError(OSError):
    """No connection could be made, so nothing was sent."""


class StaleError(OSError):
    """A pooled connection closed without a word, most likely before the request arrived."""
