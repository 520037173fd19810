"""Following the config file while the router runs."""

import asyncio
import logging
from collections.abc import Callable

from ..args import RouterArgs
from ..config import mistake, read_config

log = logging.getLogger("fastlb.config")

POLL_SECS = 0.5


class Reloader:
    """Compares the file's content, since Kubernetes changes a mounted Secret by swapping a link to its folder.

    A change counts once two readings agree, so that a file that is half written is not taken.
    """

    def __init__(
        self, given: RouterArgs, running: RouterArgs, check: Callable[[RouterArgs], None], changed: Callable[[], None]
    ) -> None:
        """`given` has the options before they were resolved. `check` may refuse new ones with a ValueError.

        `changed` is called after `running` has been updated.
        """
        self._given, self._running, self._check_more, self._changed = given, running, check, changed
        self._is_good = True

    @property
    def gauges(self) -> dict[str, tuple[str, Callable[[], float]]]:
        return {"fastlb_config_ok": ("0 while the file of --config has a mistake", lambda: self._is_good)}

    async def run(self, text: str) -> None:
        """The router runs on this content."""
        taken = last = text, ""
        while True:
            await asyncio.sleep(POLL_SECS)
            reading = await asyncio.to_thread(self._read)
            if reading == last != taken:
                taken = reading
                await self._take(*reading)
            last = reading

    def _read(self) -> tuple[str, str]:
        """The file's content, or else why there is none."""
        try:
            return read_config(str(self._given.config)), ""
        except ValueError as error:
            return "", str(error)

    async def _take(self, text: str, problem: str) -> None:
        path = self._given.config
        try:
            if problem:
                raise ValueError(problem)
            newer = await asyncio.to_thread(self._given.resolved, text)
            self._check(text, newer)
        except Exception as error:  # Nothing in the file may end a router that serves.
            self._is_good = False
            log.error("Nothing was changed: %s", error)
            return
        known, self._is_good = self._running.notices(), True
        left = [flag for flag in self._running.update(newer) if flag != "pd-disaggregation"]  # The workers imply it.
        self._changed()
        log.info("Took the changes in %s", path)
        for notice in newer.notices():
            if notice not in known:
                log.warning("%s", notice)
        if left:
            log.warning("These changes in %s need a restart: %s", path, ", ".join(left))

    def _check(self, text: str, newer: RouterArgs) -> None:
        """A file that was cut short is valid TOML, and must not open the router to everyone. Raises ValueError."""
        running = self._running
        try:
            if running.needs_key and not newer.needs_key:
                raise ValueError("it has no api-key and no tenant's keys, and only a restart opens the router to all")
            if running.admin_api_key and not newer.admin_api_key:
                raise ValueError("it has no admin-api-key, and only a restart opens the admin routes to other callers")
            if running.has_tenants and not newer.has_tenants:
                raise ValueError("it has no tenants, and only a restart stops keeping them apart")
            if not text.strip():
                raise ValueError("it is empty; if that is meant, leave a comment in it")
            self._check_more(newer)
        except ValueError as error:
            raise mistake(str(self._given.config), error) from None
