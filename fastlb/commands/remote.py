"""A running router, as an admin calls it."""

import http.client
import json
import ssl
from contextlib import suppress
from typing import Any

from ..http.address import Address
from .client import Client

Document = dict[str, Any]


class CommandError(Exception):
    """The message is for the user."""


class AbsentError(CommandError):
    """The router gave no answer, and may be back soon."""


class Remote:
    def __init__(self, url: str, key: str | None, authorities: list[str]) -> None:
        tls = ssl.create_default_context()
        try:
            self.url = str(Address.parse(url))
            for path in authorities:
                tls.load_verify_locations(path)
        except (ValueError, OSError) as error:
            raise CommandError(f"{url}: {error}") from None
        self._client = Client(self.url, key and key.strip(), tls)

    def call(self, method: str, path: str, body: object = None) -> Document:
        try:
            with self._client.open(method, path, body) as response:
                status, text = response.status, response.read()
        except (OSError, http.client.HTTPException) as error:
            raise AbsentError(f"{self.url} does not answer: {getattr(error, 'reason', error)}") from None
        except ValueError:  # This message would quote the key.
            raise CommandError("The address or the key has a character that HTTP does not allow.") from None
        answer: object = None
        with suppress(ValueError):
            answer = json.loads(text)
        if status == 401 or (status == 403 and method == "GET"):
            raise CommandError(f"{self.url} wants its admin key: give --key, or set FASTLB_ADMIN_API_KEY.")
        if not isinstance(answer, dict) or (status >= 300 and ("message" not in answer or path == "/status")):
            raise CommandError(f"{self.url} gave {status} for {path}. Is that the main port of fastlb 0.3 or later?")
        if status >= 300:
            raise CommandError(answer["message"])
        return answer

    def find(self, name: str) -> Document:
        """The worker that has this URL, this host and port, or an id that starts so."""
        workers, wanted = self.call("GET", "/workers")["workers"], name.strip().lower()
        found = [each for each in workers if len(wanted) >= 8 and each["id"].startswith(wanted)]
        with suppress(ValueError):
            address = Address.parse(name)
            same = [each for each in workers if Address.parse(each["url"]).authority == address.authority]
            found = found or [each for each in same if each["url"] == str(address)] or same * ("/" not in name)
        if len(found) != 1:
            raise CommandError(f"{self.url} has {'several workers' if found else 'no worker'} named {name}.")
        worker: Document = found[0]
        return worker
