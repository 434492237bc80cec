"""The store in a bucket that two services share, on a mock and on a real S3 server."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.models.buckets import SECRET, URL
from tests.models.dense import check_runs, files_in, form, run, upload
from tests.models.test_formats import FORMAT_1
from tests.servers import wait_until
from tests.service.calls import answer, problem

pytestmark = pytest.mark.sweep


@pytest.fixture(params=["mock_bucket", "seaweed"])
def s3(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def services(s3, start_server):
    return [start_server("--store", URL, env=s3.env) for _ in range(2)]


def test_services_share_versions_and_weights(s3, services):
    one, other = services
    with ThreadPoolExecutor() as threads:
        versions = list(threads.map(lambda i: upload(services[i % 2].http, "M", i), range(6)))
    assert sorted(versions) == [1, 2, 3, 4, 5, 6]
    for seed, version in enumerate(versions):
        check_runs(services[1 - seed % 2].http, f"M:{version}", seed)
    assert upload(one.http, "twin", 0) == 1
    assert sum(key.startswith("blobs/") for key in s3.sizes()) == 1 + 2 * 6
    assert [x["name"] for x in answer(other.http.get("/v1/models"))["models"]] == ["M", "twin"]
    assert one.http.delete("/v1/models/M").status_code == 204
    wait_until(lambda: run(other.http, "M").status_code == 404)
    check_runs(other.http, "twin", 0)
    assert other.http.delete("/v1/models/twin").status_code == 204
    assert s3.sizes() == {"models/!m/6.json": 0, "models/twin/1.json": 0}
    for server in services:
        assert files_in(server.log_path.parent / "cache/model-scratch") == {}


def test_a_folder_that_is_copied_into_a_bucket_opens(s3, services):
    for key in files_in(root := FORMAT_1 / "model-store"):
        s3.client.put(key, (root / key).read_bytes())
    request = {"model": "Dense", "inputs": [{"data": [[1, 2]]}]}
    result = answer(services[0].http.post("/v1/execute", json=request))
    assert result["outputs"][0]["data"] == [[17, 30]]


def test_deleting_never_takes_the_blobs_of_an_upload_elsewhere(s3, services):
    """Both use the same weights, which each delete may find to be unused."""

    def churn(server, name):
        for _ in range(12):
            upload(server.http, name)
            assert sum(key.startswith("blobs/") for key in s3.sizes()) == 3
            assert server.http.delete(f"/v1/models/{name}").status_code == 204

    with ThreadPoolExecutor() as threads:
        list(threads.map(churn, services, "ab"))


def test_each_side_honours_the_others_marker(s3, services):
    http = services[0].http
    upload(http, "m")
    blobs = {key for key in s3.sizes() if key.startswith("blobs/")}
    spared = min(blobs)
    s3.client.put("uploads/elsewhere", spared.removeprefix("blobs/").encode())
    http.delete("/v1/models/m")
    assert blobs & set(s3.sizes()) == {spared}

    s3.client.put("collections/elsewhere", b"")
    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(upload, http, "m")
        wait_until(lambda: sum(key.startswith("uploads/") for key in s3.sizes()) == 2)
        time.sleep(1)
        assert not waiting.done()
        s3.client.delete("collections/elsewhere")
    assert waiting.result() == 2


def test_a_store_that_refuses_or_is_down_is_a_503_and_ops_still_run(seaweed, start_server):
    refused = start_server(store=URL, env=seaweed.env | {"AWS_SECRET_ACCESS_KEY": "wrong-hush"})
    server = start_server(store=URL, env=seaweed.env)
    upload(server.http, "m")
    assert "model store" in problem(refused.http.put("/v1/models/m", **form()), 503)
    seaweed.stop()
    for response in (server.http.put("/v1/models/m", **form()), run(server.http, "other")):
        assert "model store" in problem(response, 503)
    answer(server.http.post("/v1/execute", json={"expr": "1 + 1"}))
    for log in (refused.log, server.log):
        assert not any(word in log for word in (SECRET, "wrong-hush", "Traceback"))
