"""Headless Chromium, which reaches nothing but the page."""

import asyncio
import os
from html.parser import HTMLParser

from tests.programs import program

FLAGS = """--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-sync
    --disable-component-update --no-proxy-server --hide-scrollbars""".split()  # noqa: SIM905


class Page(HTMLParser):
    """`texts` has the pieces of text within each element that has an id."""

    def __init__(self, html):
        super().__init__()
        self.texts, self.tags, self._open = {}, [], []
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        if tag not in ("meta", "link", "input"):
            self._open.append(dict(attrs).get("id"))

    def handle_endtag(self, tag):
        self._open.pop()

    def handle_data(self, data):
        for name in filter(None, self._open if data.strip() else ()):
            self.texts.setdefault(name, []).append(data.strip())


async def look_at(url, folder, seconds, *more):
    """The page after this much of its own time, which passes at once while it waits."""
    flags = [*FLAGS, "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", f"--user-data-dir={folder}", *more]
    flags += ["--no-sandbox"] * (os.geteuid() == 0)  # Chromium does not start as root with its sandbox.
    command = [program("chromium"), *flags, f"--virtual-time-budget={seconds * 1000}", "--dump-dom", url]
    process = await asyncio.create_subprocess_exec(*command, stdout=-1, stderr=asyncio.subprocess.DEVNULL)
    try:
        return Page((await asyncio.wait_for(process.communicate(), 100))[0].decode())
    finally:
        if process.returncode is None:
            process.kill()
