"""How far a prefill worker has got with what it was sent, judged from its replies alone."""

from math import inf
from typing import Final

# All limits are in the worker's own chunks or round trips, so none assumes how fast its GPU is.
_SAMPLE_CHUNKS: Final = 8  # One sample of speed covers this much work.
_SAMPLES: Final = 8
_LEAD_CHUNKS: Final = 0.125  # A worker opens with this much work left, which covers the next request's handshake.
_LEAD_TRIPS: Final = 0.7  # Where steps are short, it needs this much of its shortest round trip instead.
_SLACK_CHUNKS: Final = 1.6  # Replies lag the work by about this much, besides two round trips.
_OPEN_CHUNKS: Final = 1  # Until a step is full, a request that is sent joins it, and order gains nothing.
_SMALL_WORK: Final = 512  # Prompts up to this size are never held until they fill _SMALL_CHUNKS, so steps stay full.
_SMALL_CHUNKS: Final = 4
_SHORT_SECS: Final = 0.07  # A short step takes this long. It bounds what a client waits, so it alone is in seconds.
MOST_CHUNKS: Final = 16  # Behind a deeper queue, a prompt could be evicted before its siblings run.
_OUTDATED: Final = 0.8  # A speed that is under this share of what one reply proves dates from a warm-up or a stall.
_DOUBT: Final = 0.2  # This share of the unanswered work counts as backlog, whatever the clock says.

_HANDSHAKE_SECS: Final = 0.2  # A request that nothing holds up has reached prefill's queue after this time.

# These stand in while no speed is known.
BLIND_SECS = 1.0
_SLOWEST_SPEED: Final = 500.0
_WARM_UP_SECS: Final = 20.0  # An engine's first requests are slow, since it may still compile its kernels.


class Flight:
    """What a pace needs to know of one request."""

    def __init__(self) -> None:
        self.work = 0
        self.sent_at = 0.0
        self.position = 0  # The worker had been sent this much work in all, this request's included.
        self.delivered = 0  # Its replies had covered this much.

    def depart(self, now: float, position: int, delivered: int) -> None:
        self.sent_at, self.position, self.delivered = now, position, delivered


class Pace:
    """Learns a worker's speed, and keeps a clock of when the worker will run dry.

    Sending work moves the clock ahead, and each reply pulls it back within what the replies prove. A request that a
    later one has overtaken is taken to be waiting for its decode worker, and not to be using the GPU. Every `send` is
    followed by one `answer` or one `drop`. `opens` is always finite, so stalled requests never close a worker for good:
    they may be waiting for a dead decode worker, and closed workers would then stop the whole fleet.
    """

    def __init__(self) -> None:
        self.flying = 0
        self.unanswered = 0
        self.speed = 0.0  # This is work per second, or 0 while it is unknown.
        self._clock = 0.0
        self._last_send = 0.0
        self._sent = 0
        self._confirmed = 0  # This is the position of the latest request that was answered.
        self._largest = 0  # No unconfirmed request is larger than this.
        self._delivered = 0
        self._round_trip = inf
        self._pipe = 0.0  # The worker answers this much work in its shortest round trip.
        self._samples: list[float] = []
        self._sample_from = 0.0
        self._sample_work = 0

    def send(self, flight: Flight, now: float) -> None:
        if not self.flying:
            self._sample_from, self._sample_work = now, 0
        work = flight.work
        self.flying += 1
        self.unanswered += work
        self._sent += work
        self._largest = max(self._largest, work)
        self._last_send = now
        flight.depart(now, self._sent, self._delivered)
        if self.speed:
            self._clock = max(self._clock, now) + work / self.speed

    def answer(self, flight: Flight, work: int, chunk: int, now: float) -> None:
        """`work` is what the request turned out to be."""
        self._confirmed = max(self._confirmed, flight.position)
        latency = now - flight.sent_at
        if latency > 0:
            self._round_trip = min(self._round_trip, latency)
            self._pipe = (self._delivered - flight.delivered) * self._round_trip / latency
        self._delivered += min(work, chunk)  # A long prompt was not computed within another's round trip.
        self._sample_work += work
        if self._sample_work >= _SAMPLE_CHUNKS * chunk and now > self._sample_from:
            self._take_sample(now)
        if self.speed:
            self._clock = max(self._clock, now + (self._unconfirmed - self._slack(chunk)) / self.speed)
        self.drop(flight, now)

    def prove_speed(self, flight: Flight, work: int, now: float) -> None:
        """No worker is slower than one reply has shown, whose `work` is known from its counts."""
        latency = now - flight.sent_at
        if 0 < self.speed * latency < _OUTDATED * work:
            self.speed = work / latency
            self._samples = [self.speed]

    def drop(self, flight: Flight, now: float) -> None:
        self.flying -= 1
        self.unanswered -= flight.work
        self._confirmed = max(self._confirmed, self._sent - self.unanswered)
        self._largest = min(self._largest, self._unconfirmed)
        if self.speed:
            self._clock = min(self._clock, now + self.unanswered / self.speed)

    def run_dry(self, at: float, now: float) -> bool:
        """The worker was idle at this time. Returns whether that shows that it is computing none of its requests."""
        is_shown = self._last_send < at - _HANDSHAKE_SECS
        if is_shown:
            self._confirmed, self._largest, self._clock = self._sent, 0, now
        return is_shown

    def has_passed(self, flight: Flight) -> bool:
        """Whether the worker has computed a later request, or has run dry, since this one was sent."""
        return flight.position <= self._confirmed

    def borrow(self, speed: float, now: float) -> None:
        """Take another worker's speed until this one's is measured. With none it would draw most of a burst."""
        self.speed, self._clock = speed, now + self.unanswered / speed

    def _take_sample(self, now: float) -> None:
        """A worker that waited for requests or for decode seems slow, and one sample can be lucky."""
        if not self.speed:
            self._clock = inf  # The caller lowers this to the time that the unanswered work takes.
        self._samples = [*self._samples[1 - _SAMPLES :], self._sample_work / (now - self._sample_from)]
        self._sample_from, self._sample_work = now, 0
        self.speed = sorted(self._samples)[-2:][0]

    @property
    def _unconfirmed(self) -> int:
        return self._sent - self._confirmed

    def _slack(self, chunk: int) -> float:
        return _SLACK_CHUNKS * chunk + (2 * self._round_trip * self.speed if self._samples else 0.0)

    def _behind(self, chunk: int) -> float:
        """The work that cannot have been done, or another request would have been answered."""
        return self._unconfirmed - self._largest - self._slack(chunk)

    def done(self, chunk: int, now: float) -> int:
        """How much of the unanswered work has probably been computed."""
        if not (self.speed and self.flying):
            return 0
        left = max(0.0, (self._clock - now) * self.speed, self._behind(chunk))
        return int((1 - _DOUBT) * (self.unanswered - left))

    def opens(self, chunk: int, allowance: float) -> float:
        """When the worker should get its next request. It may be sent `allowance` more than it needs."""
        small = min(max(_SMALL_WORK * self.flying, _OPEN_CHUNKS * chunk), _SMALL_CHUNKS * chunk)
        if self.unanswered <= small + 2 * self._pipe + allowance:
            return -inf
        if not self.speed:
            return -inf if self._unconfirmed <= MOST_CHUNKS * chunk else self._last_send + BLIND_SECS
        lag = max(self._behind(chunk) - allowance, 0.0)  # A worker that has slowed down is fed more slowly.
        lead = max(_LEAD_CHUNKS * chunk / self.speed, _LEAD_TRIPS * self._round_trip if self._samples else 0.0)
        return self._clock + (lag - allowance) / self.speed - lead

    def opens_late(self, chunk: int) -> float:
        """As `opens`, for short steps. The worker is fed by its replies, so the clock's errors cannot build a queue."""
        ahead = self.speed * (self._round_trip + _SHORT_SECS) if self._samples else chunk
        if self._unconfirmed <= ahead:
            return -inf
        return self._last_send + (2 * self._unconfirmed / self.speed if self.speed else BLIND_SECS)

    def overdue_at(self, now: float) -> float:
        """By this time, the request that was sent last has been answered unless it is stalled."""
        grace = BLIND_SECS if self.speed else _WARM_UP_SECS
        return now + grace + 4 * self.unanswered / (self.speed or _SLOWEST_SPEED)
