"""Where decode workers find a prefill worker, and the fields of a request that say so."""

from typing import Final

import orjson

from ..http.address import bracketed
from .connect import Dialer, ip_of, is_loopback
from .info import ServerInfo
from .ledger import Process

_FASTEST_START_SECS: Final = 10  # No engine serves sooner than this after its process has started.


class Bootstrap:
    """One worker's bootstrap address. `locate` must be called after each change to what the worker says of itself."""

    def __init__(self) -> None:
        self.given_host: str | None = None  # An admin, the command line or a pod gave these two.
        self.given_port: int | None = None
        self.port: int | None = None
        self._host = ""
        self._edits = b""
        self._started: float | None = None
        self._is_named_locally = False  # Its host means the router's machine, though it listens on every address.
        self._has_predecessor = False

    def give(self, host: str | None, port: int | None) -> None:
        self.given_host, self.given_port = host or self.given_host, port or self.given_port

    def note_predecessor(self) -> None:
        """Another prefill process has served from this address."""
        self._has_predecessor = True

    def locate(self, url_host: str, dialer: Dialer, info: ServerInfo, is_prefill: bool) -> None:
        """A name in the worker's URL gives way to an address, since it may stand for several machines."""
        own = [
            each for each in (info.host, dialer.ip) if (ip := ip_of(each)) and not (ip.is_loopback or ip.is_unspecified)
        ]
        self._host = host = self.given_host or (own[0] if own and not ip_of(url_host) else url_host)
        self.port = (self.given_port or info.bootstrap_port) if is_prefill else None
        self._edits, self._started, listens = self._edits_at(host), info.started, ip_of(info.host)
        self._is_named_locally = bool(is_loopback(host) and not self.given_host and listens and listens.is_unspecified)

    def edits_for(self, decode: ServerInfo, to_decode: Dialer, process: Process | None) -> bytes:
        """The fields by which one decode worker finds this `process`. They end where the room's number goes."""
        host, ours, theirs = self._host, self._started, decode.started
        # Decode may have known an earlier process at this address, even before this router started.
        is_newer = ours is not None and theirs is not None and ours - theirs > _FASTEST_START_SECS
        if not (self._is_named_locally or self._has_predecessor or is_newer):
            return self._edits
        # A decode worker on another machine finds the router's `localhost` at the address that the router has there.
        if self._is_named_locally and not is_loopback(to_decode.own_ip or "localhost"):
            host = to_decode.own_ip
        # Decode keeps a prefill worker's transfer ports under the text of `bootstrap_host` for as long as that address
        # answers its heartbeats, which after a quick restart is for ever. It uses the text only in URLs, so a user name
        # before the host makes it look the ports up again, and changes nothing else. An IPv6 address cannot take one.
        if process is not None and (self._has_predecessor or is_newer) and ":" not in host:
            host = f"{int(process.started)}@{host}"
        return self._edits if host == self._host else self._edits_at(host)

    def _edits_at(self, host: str) -> bytes:
        fields = {"bootstrap_host": bracketed(host), "bootstrap_port": self.port}
        return b',%b,"bootstrap_room":' % orjson.dumps(fields)[1:-1]
