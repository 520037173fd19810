"""The few HTTP calls of a command, with the standard library."""

import asyncio
import http.client
import json
import ssl
import urllib.request
from typing import Any

TIMEOUT_SECS = 30


class Client:
    """Calls one server directly, whatever proxy the environment names."""

    def __init__(self, url: str, key: str | None = None, tls: ssl.SSLContext | None = None) -> None:
        self.url = url
        self._headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {key}"} if key else {})
        self._opener = urllib.request.OpenerDirector()
        self._opener.add_handler(urllib.request.HTTPHandler())
        self._opener.add_handler(urllib.request.HTTPSHandler(context=tls))

    def open(
        self, method: str, path: str, body: Any = None, timeout_secs: float = TIMEOUT_SECS
    ) -> http.client.HTTPResponse:
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(self.url + path, data, self._headers, method=method)
        response: http.client.HTTPResponse = self._opener.open(request, timeout=timeout_secs)
        return response

    async def call(
        self, method: str, path: str, body: Any = None, timeout_secs: float = TIMEOUT_SECS
    ) -> tuple[int, str]:
        """Status and text. Status 0 is no answer, and the text then says why."""

        def exchange() -> tuple[int, str]:
            try:
                with self.open(method, path, body, timeout_secs) as response:
                    return response.status, response.read().decode(errors="replace")
            except (OSError, http.client.HTTPException) as error:
                cause = getattr(error, "reason", error)
                return 0, str(getattr(cause, "strerror", None) or cause)

        return await asyncio.to_thread(exchange)
