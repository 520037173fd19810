import pytest

from tests.standin import Hold
from tests.support import until

from .support import SMALL_STEPS, held, prompt


@pytest.fixture
def busy(deploy, monkeypatch):
    """Each prefill worker is stuck on a request, and more wait. This gives a deployment, its faults and the tasks."""
    monkeypatch.setattr("fastlb.dispatch.direct_aborts.HEARING_SECS", 0.5)
    monkeypatch.setattr("fastlb.policies.cache_aware.pace.BLIND_SECS", 60.0)

    async def fill(prefill=1, decode=1, waiting=3, fields=lambda at: {}, engine=SMALL_STEPS, **options):
        deployment = await deploy(prefill, decode, engine=engine, **options)
        holds = [each.inject(Hold(), times=None) for each in deployment.prefills]
        tasks = []
        for at in range(prefill + waiting):
            tasks.append(deployment.generate(**{"text": prompt(at)} | fields(at)))
            await until(lambda: held(deployment) + sum(len(each.jobs) for each in deployment.prefills) >= len(tasks))
        return deployment, holds, tasks

    return fill
