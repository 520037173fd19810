"""What the tests of classes and tenants share."""

from tests.standin import Hold
from tests.support import bearer, until

ONE_SLOT = {"extra_load": {"max_running_requests": 1}}
A, B = bearer("key-a"), bearer("key-b")


def of_class(name):
    return {"x-smg-priority": name}


def two_tenants(a=None, b=None, **options):
    tables = {"a": {"keys": ["key-a"], **(a or {})}, "b": {"keys": ["key-b"], **(b or {})}}
    return {"tenants": tables, "api_key": "own", "prometheus_port": 0, **options}


def waiting(fleet):
    router = fleet.router
    return len(router._dispatchers.base.queue.places) + len(router._relay.admission.queue.places)


def decoder(fleet):
    return fleet.decode or fleet.plain


async def occupy(fleet, headers=None, **fields):
    """Start a request that runs until the hold is released."""
    hold = decoder(fleet).inject(Hold(after=2))
    running = fleet.generate(headers, text="runs", **fields)
    await hold.hit.wait()
    return hold, running


async def enqueue(fleet, text, headers=None, **fields):
    before, task = waiting(fleet), fleet.generate(headers, text=text, **fields)
    await until(lambda: waiting(fleet) > before)
    return [task]


def order_of(fleet):
    return [call.json["text"] for call in decoder(fleet).generations[1:]]
