"""The status page, in a real browser."""

import asyncio

import pytest

from tests.support import STREAMED, Client, bearer

from .browser import look_at

pytestmark = pytest.mark.timeout(200)

FULL = {"max_total_num_tokens": 1000, "num_used_tokens": 420}
MARKUP = 'v1"} <img src=x onerror=alert(1)>\\'


async def test_it_shows_the_fleet_and_its_traffic_and_text_stays_text(deploy, brisk, tmp_path):
    tenants = {"tenants": {"search": {"keys": ["key"]}}, "admin_api_key": "admin"}
    fleet = await deploy(1, 2, engine={"extra_load": FULL, "label": MARKUP}, prometheus_port=0, **tenants)
    await fleet.decodes[1].kill()
    looking = asyncio.create_task(look_at(fleet.router.metrics_url, tmp_path, 60))
    while not looking.done():
        assert (await fleet.post("/generate", STREAMED, bearer("key"))).status == 200
    page = await looking
    workers, tiles = page.texts["workers"][9:], page.texts["tiles"]
    assert page.texts["state"] == ["ready"] and page.texts["summary"] == ["standin/model · 3 workers"]
    assert workers[:3] == [fleet.decodes[1].url, "Decode", "down"] and workers[-4:] == ["42%", "42%", "–", MARKUP]  # noqa: RUF001
    figures = dict(zip(tiles[::2], tiles[1::2], strict=False))
    requests, tokens = (float(figures[f"{name} a second"].replace(",", "")) for name in ("Requests", "Output tokens"))
    assert tokens == pytest.approx(8 * requests, rel=0.5) and requests > 0 and figures["Failed"] == "0%"
    assert "1 of 2 serve" in page.texts["roles"] and "search" in page.texts["tenants"]
    assert "img" not in page.tags and page.tags.count("path") == 10


async def test_200_workers_of_two_models_fit(deploy, cluster, tmp_path):
    engines = [await cluster.start(served_name="ab"[number % 2]) for number in range(200)]
    fleet = await deploy(0, 0, engines, enable_igw=True, prometheus_port=0)
    await fleet.health_becomes(engines[-1], True)
    await fleet.cordon(engines[-1])
    page = await look_at(fleet.router.metrics_url, tmp_path, 3)
    assert page.tags.count("i") == 200 and page.texts["model"] == ["All models", "a", "b"]
    assert (
        page.texts["workers"][10:13] == [engines[-1].url, "Plain", "cordoned"] and "100 more" in page.texts["more"][0]
    )


async def test_a_scraper_still_gets_metrics_at_the_root_and_no_other_file_is_served(deploy):
    async with Client((await deploy(prometheus_port=0)).router.metrics_url) as client:
        assert "\nfastlb_ready 1.0\n" in (await client.get("/")).text
        assert (await client.get("/../metrics_port.py")).status == 404
