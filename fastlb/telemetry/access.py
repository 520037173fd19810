"""The access log: one line for each request."""

import logging
import time
from typing import Final

import orjson

from .counters import ENDED_BY, Cause, Phase
from .lines import TIME_FORMAT, json_time, quoted
from .timeline import Timeline

LOGGER: Final = logging.getLogger("fastlb.access")

_SMALL: Final = 2000
_NUMERALS: Final = [str(number) for number in range(_SMALL)]


class AccessLog:
    """Lines go to `logging` in batches, as one record each sweep: a record costs a third of a request."""

    def __init__(self) -> None:
        self.enabled = LOGGER.isEnabledFor(logging.INFO)
        self.shows_polls = LOGGER.isEnabledFor(logging.DEBUG)  # A poll only reads, and is answered with a 200.
        self._lines: list[str] = []

    def describe(self, method: str, path: str) -> str:
        """The start of the line, which all requests with one head share."""
        return f"{method or '-'} {quoted(path)}"

    def spell(self, id: str) -> str:
        """An id or a name that a client has chosen, as `write` needs it."""
        return quoted(id)

    def write(
        self,
        request: str,
        id: str,
        status: int,
        secs: float,
        cause: Cause,
        phase: Phase,
        by: str,
        how: Timeline | None,
        who: str,
    ) -> None:
        """`by` names the workers, each as " role=URL". Only generation has a timeline. `who` is any tenant."""
        ending = "worker cause=completed phase=done"
        if phase != "done":
            ending = f"{_ender(cause, by)} cause={cause} phase={phase}"
        code, ms = _numeral(status), _ms(secs)
        if how is None:
            line = f"{request} status={code} ms={ms} id={id} ended_by={ending}{by}"
        else:
            line = (
                f"{request} status={code} ms={ms} id={id} ended_by={ending} tries={_numeral(how.tries)}"
                f" queued_ms={_ms(how.queued)} ttft_ms={_ms(how.first_token) if how.first_token else '-'}{by}"
                f"{how.counters.logged}"
            )
            if how.answer_id:
                line = f"{line} answer_id={how.answer_id if how.answer_id.isalnum() else quoted(how.answer_id)}"
            if how.waited_for:
                line += f" waited_for={how.waited_for}"
            if how.class_name:
                line += f" class={how.class_name}"
            if how.tokens is not None:
                prompt, cached, output = how.tokens
                line = (
                    f"{line} prompt_tokens={_numeral(prompt)} cached_tokens={_numeral(cached) if cached >= 0 else '-'}"
                    f" output_tokens={_numeral(output)}"
                )
        self._lines.append(f"{line} tenant={who}" if who else line)

    def flush(self) -> None:
        if self._lines:
            stamp = self._stamp()
            LOGGER.info("%s", stamp + f"\n{stamp}".join(self._lines))
            self._lines.clear()
        self.enabled, self.shows_polls = LOGGER.isEnabledFor(logging.INFO), LOGGER.isEnabledFor(logging.DEBUG)

    def _stamp(self) -> str:
        return time.strftime(f"{TIME_FORMAT} ACCESS ")


class JsonAccessLog(AccessLog):
    """Each line is one JSON object, whose members have the names of the text's fields."""

    def describe(self, method: str, path: str) -> str:
        return orjson.dumps({"method": method, "path": path}).decode()[1:-1]

    def spell(self, id: str) -> str:
        return id

    def write(
        self,
        request: str,
        id: str,
        status: int,
        secs: float,
        cause: Cause,
        phase: Phase,
        by: str,
        how: Timeline | None,
        who: str,
    ) -> None:
        fields: dict[str, object] = {"status": status, "ms": int(secs * 1000), "id": id}
        fields |= {"ended_by": _ender(cause, by), "cause": cause, "phase": phase}
        if how is not None:
            ttft = int(how.first_token * 1000) if how.first_token else None
            fields |= {"tries": how.tries, "queued_ms": int(how.queued * 1000), "ttft_ms": ttft}
            fields |= {"waited_for": how.waited_for} if how.waited_for else {}
            fields |= {"model": how.counters.model} if how.counters.model else {}
            fields |= {"class": how.class_name} if how.class_name else {}
            fields |= {"answer_id": how.answer_id} if how.answer_id else {}
            tokens = [each if each >= 0 else None for each in how.tokens or ()]
            fields |= zip(("prompt_tokens", "cached_tokens", "output_tokens"), tokens, strict=False)
        fields |= {"tenant": who} if who else {}
        workers: dict[str, list[str]] = {}
        for worker in by.split():
            role, _, url = worker.partition("=")
            workers.setdefault(role, []).append(url)
        self._lines.append(f"{request},{orjson.dumps({**fields, **workers}).decode()[1:]}")

    def _stamp(self) -> str:
        return f'{{"time":"{json_time(time.time())}","level":"INFO","logger":"{LOGGER.name}",'


def access_log_in(form: str) -> AccessLog:
    return JsonAccessLog() if form == "json" else AccessLog()


def _ender(cause: Cause, workers: str) -> str:
    return ENDED_BY[cause] if workers or ENDED_BY[cause] != "worker" else "router"


def _ms(seconds: float) -> str:
    return _numeral(int(seconds * 1000))


def _numeral(number: int) -> str:
    """Spelling a number costs ten times as much as looking it up."""
    return _NUMERALS[number] if number < _SMALL else str(number)
