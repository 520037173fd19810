import ssl

import pytest
import trustme

from tests.standin import Hold
from tests.support import GENERATE, STREAMED, Client, is_whole, until


@pytest.fixture(scope="module")
def authority():
    return trustme.CA()


@pytest.fixture
def files(authority, tmp_path):
    """Paths of the authority's certificate, and of a certificate and key for 127.0.0.1."""
    issued = authority.issue_cert("127.0.0.1")
    blobs = {"ca": authority.cert_pem, "cert": issued.cert_chain_pems[0], "key": issued.private_key_pem}
    for name, blob in blobs.items():
        blob.write_to_path(tmp_path / name)
    return {name: str(tmp_path / name) for name in blobs}


def worker_context(authority, name="127.0.0.1", wants_client_cert=False):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert(name).configure_cert(context)
    if wants_client_cert:
        context.verify_mode = ssl.CERT_REQUIRED
        authority.configure_trust(context)
    return context


@pytest.fixture
async def https(deploy, files):
    trusting = ssl.create_default_context(cafile=files["ca"])
    return await deploy(ssl=trusting, server_cert_path=files["cert"], server_key_path=files["key"])


@pytest.mark.parametrize("body", [GENERATE, STREAMED])
async def test_router_serves_https(https, body):
    assert https.url.startswith("https://")
    assert is_whole(await https.post("/generate", body))


async def test_https_router_serves_no_plain_http(https):
    async with Client(https.url) as plain:
        with pytest.raises(ConnectionError):
            await plain.post("/generate", GENERATE)
    assert is_whole(await https.generate())


async def test_https_client_that_leaves_closes_the_legs(https):
    https.decode.inject(Hold(after=3))
    (await https.stream("/generate", STREAMED)).close()
    await until(lambda: https.decode.generations[0].closed)


async def test_https_refusal_arrives_whole(https):
    reply = await (await https.connect(b"hello there\r\n\r\n")).reply()
    assert (reply.status, reply.complete) == (400, True)


@pytest.mark.parametrize("body", [GENERATE, STREAMED])
async def test_workers_are_verified_with_the_given_authority(deploy, authority, files, body):
    pair = await deploy(engine={"ssl": worker_context(authority)}, ca_cert_paths=[files["ca"]])
    assert is_whole(await pair.post("/generate", body))


@pytest.mark.parametrize(("name", "trusted"), [("127.0.0.1", False), ("another.example", True)])
async def test_worker_with_a_bad_certificate_gets_nothing(deploy, authority, files, name, trusted):
    authorities = [files["ca"]] if trusted else []
    pair = await deploy(engine={"ssl": worker_context(authority, name)}, ca_cert_paths=authorities)
    assert (await pair.generate()).status == 503
    assert not pair.decode.calls


@pytest.mark.parametrize("presented", [True, False])
async def test_client_certificate_is_presented_to_workers(deploy, authority, files, presented):
    identity = {"client_cert_path": files["cert"], "client_key_path": files["key"]} if presented else {}
    context = worker_context(authority, wants_client_cert=True)
    pair = await deploy(engine={"ssl": context}, ca_cert_paths=[files["ca"]], **identity)
    assert is_whole(await pair.generate()) is presented


@pytest.mark.parametrize("option", ["server_key_path", "client_key_path"])
async def test_key_without_its_certificate_is_refused(deploy, files, option):
    with pytest.raises(ValueError, match="cert"):
        await deploy(**{option: files["key"]})
