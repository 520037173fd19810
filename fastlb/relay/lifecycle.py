"""The life of a sample, as one table. This module does no I/O. Tokens bypass it."""

from typing import Final, Literal

from ..telemetry.counters import Phase

Stage = Literal[
    "waiting",  # The sample has no workers. Its ticket is with the dispatcher.
    "prefilling",  # Both legs run, and the client has nothing from them.
    "decoding",  # Only the main leg runs, and the client has nothing from it.
    "overlapping",  # The client has output, and prefill has yet to answer. Decode already has all that it needs.
    "overlapping_batch",  # The same for a batch, whose other prompts may still need prefill.
    "streaming",  # Only the main leg runs, and the client has output.
    "ended",
]

Event = Literal[
    "pair",  # The dispatcher granted a prefill and a decode worker.
    "alone",  # It granted one worker.
    "denied",  # It will grant none: a wait ran out, a limit was hit, or the last failure is not retried.
    "prefill_done",  # Prefill's whole answer is in, and it is good.
    "prefill_failed",
    "refusal",  # Decode's stream starts by refusing the request, so prefill would wait for nothing.
    "output",  # The first events are ready for the client. If they need a merge, that is only after prefill_done.
    "batch_output",  # The same for a batch.
    "done",  # The whole answer, or the last of the stream, is ready for the client.
    "failed",  # The main leg failed, the legs had different weights, or the dispatcher took the lease back.
    "broke",  # The same, for a stream that can go on elsewhere.
    "aborted",  # The request was aborted, and no worker will say so.
    "closed",  # The exchange is over: the client left, time ran out, or another sample failed.
]

Action = Literal[
    "send",  # Send each leg.
    "finish_prefill",  # Release prefill's claim, as served.
    "drop_prefill",  # Close the prefill leg and release its claim. A failure counts against that worker.
    "commit",  # Free what a retry would need.
    "finish",  # Release the lease, as served unless the answer held an error.
    "retry",  # Close both legs, release the lease, and hand the ticket back with the failure.
    "resume",  # The same, but first make a request that continues what the client has.
    "fail",  # Give up whatever is held, and tell the exchange, which ends the request with an error.
    "close",  # Give up whatever is held.
]

# fmt: off
TABLE: Final[list[tuple[Stage, Event, Stage, Action]]] = [
    ("waiting",           "pair",           "prefilling",        "send"),
    ("waiting",           "alone",          "decoding",          "send"),
    ("waiting",           "denied",         "ended",             "fail"),

    ("prefilling",        "prefill_done",   "decoding",          "finish_prefill"),
    ("prefilling",        "prefill_failed", "waiting",           "retry"),
    ("prefilling",        "refusal",        "decoding",          "drop_prefill"),
    ("prefilling",        "output",         "overlapping",       "commit"),
    ("prefilling",        "batch_output",   "overlapping_batch", "commit"),
    ("prefilling",        "done",           "ended",             "finish"),
    ("prefilling",        "failed",         "waiting",           "retry"),

    ("decoding",          "output",         "streaming",         "commit"),
    ("decoding",          "batch_output",   "streaming",         "commit"),
    ("decoding",          "done",           "ended",             "finish"),
    ("decoding",          "failed",         "waiting",           "retry"),

    ("overlapping",       "prefill_done",   "streaming",         "finish_prefill"),
    ("overlapping",       "prefill_failed", "streaming",         "drop_prefill"),
    ("overlapping",       "done",           "ended",             "finish"),
    ("overlapping",       "failed",         "ended",             "fail"),
    ("overlapping",       "broke",          "waiting",           "resume"),

    ("overlapping_batch", "prefill_done",   "streaming",         "finish_prefill"),
    ("overlapping_batch", "prefill_failed", "ended",             "fail"),
    ("overlapping_batch", "done",           "ended",             "finish"),
    ("overlapping_batch", "failed",         "ended",             "fail"),

    ("streaming",         "done",           "ended",             "finish"),
    ("streaming",         "failed",         "ended",             "fail"),
    ("streaming",         "broke",          "waiting",           "resume"),
]
# Every stage but "ended" has these rows too.
FROM_ANYWHERE: Final[list[tuple[Event, Stage, Action]]] = [
    (                     "aborted",        "ended",             "fail"),
    (                     "closed",         "ended",             "close"),
]
# fmt: on

# The access log has these words for the stages. In the other two, it keeps the last word that applied.
_PHASES: Final[dict[Stage, Phase]] = {
    "prefilling": "prefill",
    "decoding": "decode",
    "overlapping": "stream",
    "overlapping_batch": "stream",
    "streaming": "stream",
}


class Step:
    def __init__(self, stage: Stage, action: Action) -> None:
        self.stage: Final = stage
        self.action: Final = action
        self.phase: Final = _PHASES.get(stage)


def _index() -> dict[Stage, dict[Event, Step]]:
    steps: dict[Stage, dict[Event, Step]] = {}
    for stage, event, following, action in TABLE:
        if stage not in steps:
            steps[stage] = {each: Step(end, last) for each, end, last in FROM_ANYWHERE}
        steps[stage][event] = Step(following, action)
    return steps


STEPS: Final = _index()  # An event that a stage does not list cannot happen in it, and raises KeyError.
