import asyncio
import random

from fastlb.http.outbox import COPY_LIMIT, Outbox


class Transport(asyncio.Transport):
    def __init__(self):
        self.written, self.closing = [], False

    def write(self, data):
        assert not self.closing
        self.written.append(data)

    def is_closing(self):
        return self.closing


async def test_every_write_is_made_in_its_order_by_the_next_turn():
    rng, outbox = random.Random(0), Outbox()
    wanted = {Transport(): [] for _ in range(3)}
    for _ in range(300):
        for _ in range(rng.choice([1, 2, 5, 200])):
            transport, message = rng.choice(list(wanted)), rng.randbytes(rng.choice([4] * 50 + [COPY_LIMIT]))
            if rng.random() < 0.01:
                outbox.write_pieces(transport, (message[:2], message[2:]))
            else:
                outbox.write(transport, message)
            wanted[transport].append(message)
        await asyncio.sleep(0)
        assert all(transport.written == messages for transport, messages in wanted.items())


async def test_writes_wait_for_each_other_only_while_batches_are_worth_it():
    outbox, transport = Outbox(), Transport()

    async def waited(writes):
        transport.written.clear()
        for _ in range(writes):
            outbox.write(transport, b"x")
        made = len(transport.written)
        await asyncio.sleep(0)
        return writes - made

    assert [await waited(writes) for writes in (10, 10, 2, 2)] == [10, 10, 2, 0]
    assert [await waited(10) for _ in range(10)][-1] == 10


async def test_a_transport_that_closes_meanwhile_costs_the_others_nothing():
    outbox, gone, other = Outbox(), Transport(), Transport()
    for transport in (gone, other):
        outbox.write(transport, b"x")
    gone.closing = True
    await asyncio.sleep(0)
    assert (gone.written, other.written) == ([], [b"x"])
