"""TLS contexts from the files that the options name."""

import ssl
from collections.abc import Iterator, Sequence
from contextlib import contextmanager


@contextmanager
def _loading(*paths: str | None) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ValueError(f"cannot load {' with '.join(filter(None, paths))}: {error}") from None


def towards_clients(cert: str | None, key: str | None) -> ssl.SSLContext | None:
    if not cert:
        return None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.set_alpn_protocols(["http/1.1"])
    context.num_tickets = 1  # One lets a client resume, and OpenSSL's second would add 7% to each handshake.
    with _loading(cert, key):
        context.load_cert_chain(cert, key)
    return context


def towards_workers(cert: str | None, key: str | None, authorities: Sequence[str]) -> ssl.SSLContext:
    context = ssl.create_default_context()
    for path in authorities:
        with _loading(path):
            context.load_verify_locations(path)
    if cert:
        with _loading(cert, key):
            context.load_cert_chain(cert, key)
    return context
