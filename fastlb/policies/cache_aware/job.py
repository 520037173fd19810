"""What `cache_aware` knows of one prompt."""

from typing import Final

from .account import Account
from .pace import Flight
from .prefix_index import Marks
from .work import Rate, work_of

# A job passes through these stages in order. Only the scheduler keeps one in the first two.
UNPLACED: Final = 0
PLACED: Final = 1  # Its worker has been chosen, and is charged for it.
SENT: Final = 2
ENDED: Final = 3


class Job(Flight):
    """A job has one prompt's size, its worker and its charges. It has none of the prompt's bytes."""

    def __init__(self, account: Account, rate: Rate, size: int, items: int, attachments: int) -> None:
        super().__init__()
        self.account = account  # This means nothing while the job is unplaced.
        self.rate, self.size, self.items, self.attachments = rate, size, items, attachments
        self.tokens = rate.tokens_in(size, attachments)
        self.stage = UNPLACED
        self.number = 0  # The index knows the job as the choice of this number.
        self.cached = 0  # Its worker is believed to have this many of its bytes.
        self.running = 0  # Its worker is charged this much until the whole request ends.
        self.matched = 0  # Its worker was once sent this many of its tokens. If this is set, the reply tests the cache.
        self.age = 0  # That many tokens had been written since.
        self.marks: Marks | None = None  # These spare a waiting job a second hashing, and tell other routers of it.
        self.conversation = 0
        self.arrival = 0.0  # The scheduler's progress stood here when the job arrived.
        self.urgency = 0  # The lowest goes first, whatever the work.

    def arrive(self, progress: float, urgency: int) -> None:
        self.arrival, self.urgency = progress, urgency

    def tokens_in(self, size: int) -> float:
        return self.tokens * size / self.size if size else 0.0

    def work_with(self, cached: int) -> int:
        return work_of(self.tokens, self.tokens_in(cached), self.items)
