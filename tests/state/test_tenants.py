"""What replicas share of their tenants."""

from tests.dispatch.support import is_aborted
from tests.front.support import A, B, occupy, two_tenants
from tests.support import is_whole, sampling, until

from .support import meet


async def test_replicas_share_a_token_limit_and_a_tenants_aborts(deploy, redis):
    options = two_tenants(a={"tokens_per_minute": 100}, state=redis.url)
    first = await deploy(**options)
    second = await deploy(first.prefills, first.decodes, **options)
    await meet(first, second)
    (_, own), (hold, other) = await occupy(first, A, rid="same"), await occupy(first, B, rid="same")
    assert (await second.post("/abort_request", {"rid": "same"}, A)).status == 200
    assert is_aborted(await own)
    hold.release()
    assert is_whole(await other, "runs")

    await first.generate(A, **sampling(max_new_tokens=300))
    await until(lambda: second.router._tenants.named("a")._used > 200)
    assert (await second.generate(A)).status == 429 and is_whole(await second.generate(B))
