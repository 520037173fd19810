"""Who may call what."""

import ipaddress
import logging
import socket
from hmac import compare_digest
from urllib.parse import urlsplit

from ..args import RouterArgs
from ..http.client import ClientConnection
from ..http.errors import HttpError
from ..http.request import Head
from ..protocol.routes import Route

log = logging.getLogger("fastlb.relay")

_MAX_LOGGED = 1024
_MAPPED = "::ffff:"  # On `--host ::`, an IPv4 address has this prefix.
_RELAYED = (b"forwarded", b"via", b"x-real-ip", b"x-forwarded-", b"x-envoy-", b"cf-connecting-ip", b"true-client-ip")
_FROM_A_PAGE = (b"origin", b"referer", b"sec-fetch-site")
_CHALLENGE = b"www-authenticate: Bearer\r\n"
_NOT_TRUSTED = (
    "With no --admin-api-key, this route is open only to callers on the router's machine or in a network"
    " given to --admin-allow, and never through a proxy or from a web page."
)


def bearer_token(authorization: bytes) -> bytes:
    scheme, _, token = authorization.replace(b"\t", b" ").partition(b" ")
    return token.strip() if scheme.lower() == b"bearer" else b""


def presents(head: Head, *keys: str | None) -> bool:
    given = bearer_token(head.headers.get(b"authorization", b"")), head.headers.get(b"x-api-key", b"")
    return any(compare_digest(each, key.encode()) for key in keys if key for each in given)


def is_operator(head: Head, args: RouterArgs) -> bool:
    """Whether the caller has one of the router's own keys, or needs none."""
    return not args.needs_key or presents(head, args.admin_api_key, args.api_key, *args.earlier_api_keys)


class Guard:
    """Decides from a head, and from the caller's address, whether a route may be called."""

    def __init__(self, args: RouterArgs) -> None:
        self._args = args
        self._networks = [ipaddress.ip_network(network) for network in args.admin_allow]
        self._refused: set[str] = set()

    def denial(self, route: Route, head: Head, client: ClientConnection, has_tenant_key: bool) -> HttpError | None:
        args, access, admin_key = self._args, route.access, self._args.admin_api_key
        if access == "open":
            return None
        if has_tenant_key or (args.trust_tenant_header and args.tenant_header_name.encode() in head.headers):
            if not (has_tenant_key or is_operator(head, args)):
                return _no_key()
            return None if route.is_for_tenants else HttpError(403, "This route is not open to tenants.")
        if presents(head, admin_key):
            return None
        if access != "normal" and admin_key:
            return HttpError(401, "Unauthorized: this route needs the router's --admin-api-key.", _CHALLENGE)
        if not is_operator(head, args):
            return _no_key()
        if access == "admin" and not self._trusted(head, client):
            self._log_once(client)
            return HttpError(403, _NOT_TRUSTED)
        return None

    def _log_once(self, client: ClientConnection) -> None:
        """Engines register themselves from other machines, and some trainers then hang without a word."""
        address = (client.transport.get_extra_info("peername") or ["an unknown address"])[0].removeprefix(_MAPPED)
        if address not in self._refused and len(self._refused) < _MAX_LOGGED:
            self._refused.add(address)
            log.warning(
                "Refused an admin call from %s. To allow that address, set --admin-allow %s or FASTLB_ADMIN_ALLOW=%s;"
                " a call through a proxy or from a web page needs --admin-api-key.",
                *[address] * 3,
            )

    def cors_headers(self, head: Head) -> bytes:
        origin, allowed = head.headers.get(b"origin"), self._args.cors_allowed_origins
        if not (origin and ("*" in allowed or origin.decode("latin-1").lower() in allowed)):
            return b"vary: Origin\r\n" if allowed else b""
        lines = b"vary: Origin\r\naccess-control-allow-origin: %b\r\n" % origin
        if head.method != "OPTIONS":
            return lines + b"access-control-expose-headers: x-request-id, retry-after\r\n"
        return lines + (
            b"access-control-allow-methods: GET, POST, PUT, DELETE\r\naccess-control-max-age: 600\r\n"
            b"access-control-allow-headers: %b\r\n" % head.headers.get(b"access-control-request-headers", b"*")
        )

    def _trusted(self, head: Head, client: ClientConnection) -> bool:
        if any(name.startswith(_RELAYED) or name in _FROM_A_PAGE for name in head.headers):
            return False
        if head.headers.get(b"user-agent", b"").startswith(b"Mozilla/"):  # A page can fetch with none of those headers.
            return False
        peer, ours = client.transport.get_extra_info("peername"), client.transport.get_extra_info("sockname")
        if not (peer and ours):
            return False
        address = ipaddress.ip_address(peer[0])
        address = getattr(address, "ipv4_mapped", None) or address
        if any(address in network for network in self._networks):
            return True
        own_ip = ours[0].removeprefix(_MAPPED)
        return (address.is_loopback or peer[0] == ours[0]) and _is_addressed_to(head, own_ip, ours[1])


def _no_key() -> HttpError:
    return HttpError(401, "Unauthorized: send the API key as a bearer token or in x-api-key.", _CHALLENGE)


def _is_addressed_to(head: Head, ip: str, port: int) -> bool:
    """Whether a local caller meant this very socket. A local proxy that adds no header still shows in one of two ways.

    It passes on the Host that its own client called, or it speaks HTTP/1.0, as nginx does unless told otherwise.
    """
    try:
        called = urlsplit("//" + head.headers.get(b"host", b"").decode("latin-1"))
        host, called_port = called.hostname or "", called.port
    except ValueError:
        return False
    own_names = ("localhost", "127.0.0.1", "::1", ip, socket.gethostname().lower())
    return not head.http10 and (called_port == port if called_port else host in own_names)
