"""Keeping one tenant's rids, sessions, stored responses and cached prefixes apart from another's."""

import hashlib
import hmac
import secrets
from typing import Final

from msgspec import Raw

from .bodies import BadRequestError
from .fields import Fields
from .splice import decode, encode, first_byte, is_set
from .values import batch_items

_RESPONSE: Final = "resp_"  # SGLang looks up no stored response whose id starts otherwise.
_BEFORE_AN_ID: Final = (b'id":"', b'id": "', b'id":"resp_', b'id": "resp_')
_MAX_NAMES: Final = 2**21  # This many bytes of names and salts are read in one field.


class Namespace:
    """Workers know each of a tenant's names with a prefix, which has a fixed width and follows from the tenant's name.

    So no name can reach another tenant's, on any replica, and nothing needs storing. A name that the router makes up
    is given to the client with the prefix. One that the client has chosen comes back as it was.
    """

    def __init__(self, tenant: str, salt_key: str | None) -> None:
        """Callers who are no tenant have an empty name, and no prefix. With a `salt_key` the cache is private."""
        self._prefix = hashlib.sha256(tenant.encode()).hexdigest()[:16] if tenant else ""
        self._salt_key = hmac.digest(salt_key.encode(), tenant.encode(), "sha256") if salt_key else b""
        self._own_salt = encode(self._salted("")) if salt_key else b""
        self.is_private: Final = bool(salt_key)

    def own(self, name: str) -> str:
        lead = _RESPONSE if name.startswith(_RESPONSE) else ""
        rest = name[len(lead) :]
        return name if rest.startswith(self._prefix) else lead + self._prefix + rest

    def new_name(self) -> str:
        return self._prefix + secrets.token_hex(8)

    def restored(self, output: bytes) -> bytes:
        """An answer, or whole events, with the client's own names. Text stays, since its quotes are escaped."""
        prefix = self._prefix.encode()
        if prefix in output:
            for before in _BEFORE_AN_ID:
                output = output.replace(before + prefix, before)
        return output

    def edits(self, fields: Fields, stores: bool) -> tuple[bytes, bool]:
        """The edits that put a request into this namespace, and whether its answer must be `restored`.

        `stores` says that the route names its answers by `request_id`. Raises BadRequestError.
        """
        salt = b',"cache_salt":' + self._salt_for(fields.cache_salt) if self.is_private else b""
        if not (self._prefix and (stores or fields.rid or fields.session_id or fields.session_params)):
            return salt, False
        given: dict[str, object] = {}
        for name in ("rid", "session_id", "session_params", "request_id", "previous_response_id"):
            if is_set(value := getattr(fields, name)):
                given[name] = _decoded(value)
        owned = {name: self._owned(value) for name, value in given.items()}
        is_renamed = owned != given
        if stores and "request_id" not in owned:
            owned["request_id"] = _RESPONSE + self.new_name()
        if "session_params" in owned and "rid" not in owned:  # A later turn may name this one.
            owned["rid"] = self.new_name()
        return salt + (b"," + encode(owned)[1:-1] if owned else b""), is_renamed

    def _owned(self, value: object) -> object:
        """What is no name is left for the engine to refuse."""
        if isinstance(value, list):
            return [self.own(each) if isinstance(each, str) else each for each in value]
        if isinstance(value, dict):
            return value | {key: self.own(value[key]) for key in ("id", "rid") if isinstance(value.get(key), str)}
        return self.own(value) if isinstance(value, str) else value

    def _salt_for(self, given: Raw) -> bytes:
        if not is_set(given):
            return self._own_salt
        salt = _decoded(given)
        return encode([self._salted(each) for each in salt] if isinstance(salt, list) else self._salted(salt))

    def _salted(self, salt: object) -> str:
        if not isinstance(salt, str):
            raise BadRequestError("cache_salt must be a string, or a list of strings.")
        return hmac.digest(self._salt_key, salt.encode(), "sha256").hex()[:32]


def _decoded(value: Raw) -> object:
    if len(value) > _MAX_NAMES:
        raise BadRequestError(f"A request's names and salts may take at most {_MAX_NAMES} bytes in one field.")
    if first_byte(value) == b"[":
        batch_items(value)  # This refuses more names than a batch can have.
    return decode(value)
