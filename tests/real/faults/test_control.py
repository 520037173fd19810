"""Updates, adapters and the release of memory, all through the router."""

import shutil
from concurrent.futures import wait

import pytest

from ..harness import pd_router
from .support import in_background, post, reason, roll_out, status


@pytest.fixture
def http(fleet, trio):
    with pd_router(fleet, policy="round_robin") as http:
        yield http


def test_an_update_with_no_version_gets_a_label_that_outlives_the_router(fleet, trio, expected, checkpoints):
    behind, *updated = trio
    with pd_router(fleet, prefill_urls=[(updated[0].url, None)]) as http:
        post(http, "/update_weights_from_disk", model_path=str(checkpoints / "1"))
        assert roll_out(http) == expected[1]
    [label] = {engine.version for engine in updated}
    assert label.startswith("fastlb-")

    with pd_router(fleet, prefill_urls=[(updated[0].url, None)], policy="round_robin") as http:
        post(http, "/workers", url=behind.url, worker_type="prefill")
        assert status(http, behind)["fenced"]
        assert roll_out(http) == expected[1]


@pytest.mark.parametrize("files", ["the same", "replaced"])
def test_a_fenced_worker_that_loads_the_fleets_path_must_match_its_checksum(
    fleet, trio, expected, checkpoints, tmp_path, files
):
    """The only decode worker is the fenced one, so its checksum is compared with that of a prefill worker."""
    behind, latest = trio[2], {"model_path": str(tmp_path)}
    shutil.copytree(checkpoints / "1", tmp_path, dirs_exist_ok=True)
    with pd_router(fleet, decode_urls=[]) as http:
        post(http, "/update_weights_from_disk", **latest)
        post(http, "/workers", url=behind.url, worker_type="decode")
        assert status(http, behind)["fenced"]
        if files == "replaced":
            (tmp_path / "model.safetensors").unlink()
            shutil.copy(checkpoints / "2" / "model.safetensors", tmp_path)
        post(http, f"/workers/{status(http, behind)['id']}/update_weights_from_disk", **latest)
        assert status(http, behind)["fenced"] == (files == "replaced")
        if files == "the same":
            assert roll_out(http) == expected[1]
            assert len({engine.version for engine in trio}) == 1


def test_an_adapter_is_loaded_and_unloaded(http, trio, plain, expected, checkpoints):
    adapter = {"lora_name": "tuned", "lora_path": str(checkpoints / "adapter")}
    for each in (http, plain.http):
        post(each, "/load_lora_adapter", **adapter)
    assert roll_out(http, lora_path="tuned") == roll_out(plain.http, lora_path="tuned") != expected[0]
    assert roll_out(http) == expected[0]
    for each in (http, plain.http):
        post(each, "/unload_lora_adapter", lora_name="tuned")
    assert [len(engine.http.get("/v1/models").json()["data"]) for engine in trio] == [1, 1, 1]
    assert roll_out(http) == expected[0]


def test_requests_wait_until_all_released_memory_is_back(http, trio, expected, checkpoints):
    """On the CPU an engine goes through every step of a release, but frees nothing."""
    assert roll_out(http) == expected[0]
    post(http, "/release_memory_occupation")
    with in_background(roll_out, http) as answers:
        post(http, "/resume_memory_occupation", tags=["weights"])
        post(http, "/update_weights_from_disk", model_path=str(checkpoints / "1"), weight_version="1")
        assert not wait([answers], timeout=1).done
        post(http, "/resume_memory_occupation", tags=["kv_cache", "cuda_graph"])
        assert answers.result(timeout=30) == expected[1]
    assert [reason(http, engine) for engine in trio] == ["", "", ""]


def test_an_update_soon_after_a_broken_transfer_fences_no_decode_worker(http, trio, expected, checkpoints):
    """Decode keeps an aborted request's KV until prefill says that it writes no more, and cannot flush meanwhile."""
    sick, _, decode = trio
    assert roll_out(http) == expected[0]
    with sick.frozen(""):
        assert roll_out(http, stream=True) == expected[0]  # Two of the four are moved off the frozen worker.
        assert http.delete(f"/workers/{status(http, sick)['id']}").is_success
        post(http, "/update_weights_from_disk", model_path=str(checkpoints / "1"), weight_version="1")
    assert not status(http, decode)["fenced"]
    assert roll_out(http) == expected[1]
