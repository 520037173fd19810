"""Calls that only read share connections."""


async def test_tokenize_reuses_a_connection_and_survives_its_loss(deploy):
    fleet = await deploy(0, 0, 1)
    for _ in range(10):
        assert (await fleet.post("/v1/tokenize", {"prompt": "a"})).status == 200
    assert len({call.connection for call in fleet.plain.calls_to("/v1/tokenize")}) < 5
    fleet.plain.go_stale()
    assert (await fleet.post("/v1/tokenize", {"prompt": "a"})).status == 200
