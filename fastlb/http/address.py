"""A worker's URL, as people type it."""

import re
from dataclasses import dataclass
from urllib.parse import urlsplit

_DEFAULT_PORTS = {"http": 80, "https": 443, "grpc": None}
_HOST = re.compile(r"[a-z0-9_.-]+|[0-9a-f:.]+(%[a-z0-9_.-]+)?")
_PATH = re.compile(r"(/([\w.~!$&'()*+,;=:-]|%[0-9a-fA-F]{2})+)*", re.ASCII)


def bracketed(host: str) -> str:
    return f"[{host}]" if ":" in host else host


@dataclass(frozen=True, slots=True)
class Address:
    """The scheme, host, port and path of a worker. Two spellings of one URL parse to equal addresses."""

    scheme: str
    host: str
    port: int
    path: str = ""  # This is empty, or starts with a slash and does not end with one.

    @classmethod
    def parse(cls, url: str) -> "Address":
        text = url.strip()
        if "@" in text:  # The message does not quote the URL, which may hold a password.
            raise ValueError("a worker URL cannot hold '@': give keys with --api-key, and ranks with --dp-aware")
        try:
            parts = urlsplit(text if "://" in text else f"http://{text}")
            port = _DEFAULT_PORTS.get(parts.scheme) if parts.port is None else parts.port
        except ValueError as error:
            raise ValueError(f"bad worker URL {url!r}: {error}; write http://HOST:PORT or http://[IPV6]:PORT") from None
        if parts.scheme not in _DEFAULT_PORTS:
            raise ValueError(f"bad worker URL {url!r}: the scheme must be http, https or grpc")
        path = parts.path.rstrip("/")
        lacks_scheme = bool(path) and "://" not in text  # Otherwise http:/HOST would name the host "http".
        if lacks_scheme or not (parts.hostname and _HOST.fullmatch(parts.hostname) and port and text.isprintable()):
            raise ValueError(f"bad worker URL {url!r}: write http://HOST:PORT or http://[IPV6]:PORT")
        if parts.query or parts.fragment or not _PATH.fullmatch(path):
            raise ValueError(f"bad worker URL {url!r}: only a plain path may follow, as in http://HOST:PORT/PATH")
        if path and parts.scheme == "grpc":
            raise ValueError(f"bad worker URL {url!r}: leave out the path, as in grpc://HOST:PORT")
        return cls(parts.scheme, parts.hostname, port, path)

    @property
    def authority(self) -> str:
        return f"{bracketed(self.host)}:{self.port}"

    def __str__(self) -> str:
        return f"{self.scheme}://{self.authority}{self.path}"
