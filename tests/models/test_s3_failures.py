"""The store in a bucket that throttles, stalls, refuses, or fails after it has acted."""

import itertools
import time

import numpy as np
import pytest

from service.errors import UnavailableError
from service.model_store.store import ModelStore
from service.models.names import Reference
from service.settings import Settings
from tests.models.buckets import SECRET, URL
from tests.models.dense import check_runs, upload, weights
from tests.models.in_process import add
from tests.models.mock_bucket import Failure
from tests.servers import wait_until
from tests.service.calls import answer, problem

IN_PARTS = 600_000  # Enough columns that the matrix is sent in two parts.


@pytest.fixture
def open_store(mock_bucket, monkeypatch, tmp_path):
    for name, value in mock_bucket.env.items():
        monkeypatch.setenv(name, value)
    return lambda url=URL: ModelStore(Settings(store=url, cache_dir=tmp_path))


def once(is_wanted, failure, seconds=0):
    counter = itertools.count()

    def interfere(request):
        if is_wanted(request) and next(counter) == 0:
            time.sleep(seconds)
            return failure

    return interfere


def is_a_part(request):
    return "partNumber" in request.query


def check_stored(store, columns):
    found = {x.shape: x.value() for x in store.open("m", 1).weights}
    for array in weights(0, columns).values():
        np.testing.assert_array_equal(found[array.shape], array)


@pytest.mark.sweep
def test_a_refusal_keeps_its_code_and_the_service_is_not_ready(mock_bucket, start_server):
    server = start_server(store=URL, env=mock_bucket.env)
    http = server.http
    upload(http, "m")
    check_runs(http, "m")
    assert answer(http.get("/v2/health/ready")) == {"ready": True}
    mock_bucket.interfere = lambda request: Failure(403, "AccessDenied")
    detail = problem(http.get("/v1/models"), 503)
    wait_until(lambda: http.get("/v2/health/ready").status_code == 503, seconds=10)
    assert "AccessDenied" in detail and "AccessDenied" in server.log and SECRET not in server.log
    answer(http.get("/readyz"))  # Ops and expressions need no store.
    mock_bucket.interfere = lambda request: None
    wait_until(lambda: http.get("/v2/health/ready").status_code == 200)


def test_a_missing_bucket_is_called_one(open_store, caplog):
    store = open_store("s3://absent")
    for call in (lambda: add(store, "m"), lambda: store.open("m", 1), store.describe_all):
        with pytest.raises(UnavailableError, match="bucket does not exist"):
            call()
    assert "NoSuchBucket" in caplog.text


def test_a_bucket_that_asks_for_slowness_is_waited_for(mock_bucket, open_store):
    store, until = open_store(), time.monotonic() + 2
    slow_down = Failure(503, "SlowDown")
    mock_bucket.interfere = lambda request: slow_down if time.monotonic() < until else None
    assert store.describe_all() == []


@pytest.mark.sweep
def test_writes_that_land_and_are_answered_with_errors_make_one_version(mock_bucket, open_store):
    seen = set()

    def interfere(request):
        """Each write, the joining of parts included, fails the first time."""
        write = request.command, request.key, *sorted(request.query)
        if request.command in ("PUT", "POST") and write not in seen:
            seen.add(write)
            return Failure(500, "InternalError", lands=True)

    store, mock_bucket.interfere = open_store(), interfere
    assert add(store, "m", 0, IN_PARTS).version == 1
    assert store.versions(Reference("m")) == [1]
    check_stored(store, IN_PARTS)


def test_a_manifest_that_lands_and_is_answered_with_an_error_is_one_version(
    mock_bucket, open_store
):
    failure = Failure(500, "InternalError", lands=True)
    mock_bucket.interfere = once(lambda x: x.command == "PUT" and "1.json" in x.key, failure)
    add(store := open_store(), "m")
    assert store.versions(Reference("m")) == [1]


@pytest.mark.sweep
def test_an_upload_mends_a_blob_that_was_damaged_in_the_bucket(mock_bucket, open_store):
    add(store := open_store(), "m")
    key = min(key for key, size in mock_bucket.sizes().items() if size == 4 * 3 * 4)
    mock_bucket.client.put(key, bytes(4 * 3 * 4))
    with pytest.raises(UnavailableError, match="is damaged"):
        store.open("m", 1)
    add(store, "twin")
    check_stored(store, 3)


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("failure", "seconds"), [(Failure(500, "InternalError"), 7), (None, 35)], ids=["fails", "ends"]
)
def test_a_slow_part_is_waited_for_and_sent_again(mock_bucket, open_store, failure, seconds):
    mock_bucket.interfere = once(is_a_part, failure, seconds)
    add(store := open_store(), "m", 0, IN_PARTS)
    check_stored(store, IN_PARTS)
