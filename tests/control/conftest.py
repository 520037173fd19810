import pytest

from .trainer import Trainer, succeeded


@pytest.fixture
def train(deploy):
    """Starts two prefills and two decodes, and a trainer whose group they have joined."""

    async def start(prefill=2, decode=2, plain=0, **options):
        trainer = Trainer(await deploy(prefill, decode, plain, **{"policy": "round_robin"} | options))
        assert succeeded(await trainer.init())
        return trainer.fleet, trainer

    return start
