"""What is particular to S3, GCS and Azure, with each one's real client."""

import collections
import json
import re
import uuid
from urllib.parse import parse_qs, urlsplit

import numpy as np
import pytest
from support import column, example, frame, gzipped, ints, snapshot

import tfrio
from tfrio.storage.stores import buckets, retries, uploads
from tfrio.storage.stores.paths import Locator

pytestmark = pytest.mark.framework

only_s3 = pytest.mark.parametrize("place", ["s3"], indirect=True)
only_gcs = pytest.mark.parametrize("place", ["gs"], indirect=True)

LARGE = {"id": np.arange(12_000), "x": np.zeros((12_000, 250), "f4")}


@pytest.fixture
def copies_in_parts(monkeypatch):
    monkeypatch.setattr(buckets, "LARGEST_SINGLE_COPY", 1 << 20)
    monkeypatch.setattr(uploads, "_COPIED_PART_BYTES", 5 << 20)


def listed_prefixes(place):
    queries = (parse_qs(urlsplit(path).query) for _, path, _ in place.proxy.requests)
    return {query["prefix"][0] for query in queries if "prefix" in query}


@pytest.mark.parametrize("place", ["s3", "gs"], indirect=True)
def test_a_bucket_that_may_not_be_listed(place):
    url = f"{place.url}/a.tfrecord"
    tfrio.write({"id": np.arange(3, dtype="u1")}, url, storage_options=place.options)
    place.proxy.fault = lambda method, path: 403 if "prefix=" in path else None
    assert tfrio.read(url, storage_options=place.options).to_numpy()["id"].dtype == np.uint8
    with pytest.raises(PermissionError):
        tfrio.read(place.url, storage_options=place.options)


@pytest.mark.parametrize("place", ["s3", "gs"], indirect=True)
def test_one_file_is_read_without_listing_its_folder(place):
    url = place.put("a.tfrecord", frame(example(id=ints(7))))
    place.put("b.tfrecord", b"")
    assert column(url, storage_options=place.options) == [7]
    folder = Locator(place.options)(place.url)
    assert list(folder.list("a")) == ["a.tfrecord"]
    assert folder.list("c") == {}
    assert f"{folder.name}/" not in listed_prefixes(place)


@only_s3
def test_a_few_names_take_one_page(place):
    for name in "a", "b/1", "c", "d", "e":
        place.put(name, b"")
    folder = Locator(place.options)(place.url)
    assert 2 <= len(folder.store.names(folder.path, 2)) < 5
    assert sorted(folder.store.names(folder.path, 9)) == list("abcde")
    assert len(place.proxy.requests) == 2


@only_s3
@pytest.mark.parametrize("algorithm", ["SHA256", "CRC32"])
def test_s3_checksums(place, algorithm):
    options = place.options | {"s3_additional_kwargs": {"ChecksumAlgorithm": algorithm}}
    tfrio.write(LARGE, f"{place.url}/a.tfrecord", storage_options=options)
    assert column(f"{place.url}/a.tfrecord", storage_options=options) == list(range(12_000))


def test_a_copied_part_keeps_its_checksum():
    reply = {"ETag": "e", "ChecksumCRC32": "c", "LastModified": 0}
    assert uploads.finished_part(2, reply) == {"PartNumber": 2, "ETag": "e", "ChecksumCRC32": "c"}


@only_s3
@pytest.mark.usefixtures("copies_in_parts")
def test_a_failed_copy_leaves_no_upload_open(place):
    url, options = f"{place.url}/a.tfrecord", {"storage_options": place.options, "shards": 1}
    place.proxy.fault = lambda _, path: 403 if "-of-" in path and "partNumber=2" in path else None
    with pytest.raises(OSError, match="mode='resume'"):
        tfrio.write(LARGE, url, **options)
    opened = place.fs.list_multipart_uploads("bucket")
    assert not [upload for upload in opened if upload["Key"].split("/")[0] in place.url]
    place.proxy.reset()
    tfrio.write(LARGE, url, mode="resume", **options)
    assert sum("partNumber" in path for _, path, _ in place.proxy.requests) == 3
    assert column(url, storage_options=place.options) == list(range(12_000))


@only_s3
def test_a_versioned_bucket_keeps_no_staged_shard(place):
    bucket = uuid.uuid4().hex
    place.fs.call_s3("create_bucket", Bucket=bucket)
    place.fs.make_bucket_versioned(bucket)
    for number in range(2):
        options = {"shards": 2, "mode": "overwrite", "storage_options": place.options}
        tfrio.write({"id": [number, 5]}, f"s3://{bucket}/a.tfrecord", **options)
    keys = [v["Key"] for v in place.fs.call_s3("list_object_versions", Bucket=bucket)["Versions"]]
    assert not [key for key in keys if key.endswith(".part")]
    assert keys.count("a-00000-of-00002.tfrecord") == 2  # the user's own history stays


@only_gcs
def test_staged_objects_are_deleted_by_generation(place):
    tfrio.write({"id": [1, 2]}, f"{place.url}/a", shards=2, storage_options=place.options)
    deleted = [p for method, p, _ in place.proxy.requests if method == "DELETE" and ".part" in p]
    assert deleted and all("generation=" in path for path in deleted)


@pytest.mark.parametrize("place", ["s3", "gs", "az"], indirect=True)
def test_an_object_with_content_encoding_is_read_as_it_is_stored(place):
    records = frame(*(example(id=ints(number * 7919 % 10007)) for number in range(2000)))
    url = place.put("a.tfrecord", gzipped(records))
    dataset = tfrio.read(url, storage_options=place.options)
    place.proxy.reset()
    place.proxy.extra_headers = {"Content-Encoding": "gzip"}
    assert len(list(dataset.serialized())) == 2000
    if url.startswith("gs"):  # without this, GCS decompresses the object and ignores the range
        assert {headers["Accept-Encoding"] for _, _, headers in place.proxy.requests} == {"gzip"}


@pytest.mark.parametrize("place", ["az"], indirect=True)
def test_an_azure_url_keeps_its_account(place):
    folder = place.url.replace("az://bucket", "abfs://bucket@account.dfs.core.windows.net")
    options = {"storage_options": place.options}  # whose connection string gives the address
    result = tfrio.write({"id": [1, 2]}, f"{folder}/a.tfrecord", shards=2, **options)
    expected = [f"{folder}/a-0000{number}-of-00002.tfrecord" for number in range(2)]
    assert list(result.files) == list(tfrio.read(folder, **options).files) == expected
    assert column(result.files, **options) == [1, 2]


@only_s3
def test_a_directory_bucket_is_listed_by_whole_folders(place):
    """The proxy refuses other prefixes, as S3 Express does. No local server has its sessions."""

    def fault(method, path):
        (prefix,) = parse_qs(urlsplit(path).query).get("prefix", ["/"])
        return None if prefix.endswith("/") else 400

    # Nor can one check its signatures, so the bucket is made public.
    bucket, plain = f"{uuid.uuid4().hex}--use1-az4--x-s3", {"signature_version": "s3v4"}
    allowed = {"Effect": "Allow", "Principal": "*", "Action": "s3:*"}
    allowed["Resource"] = [f"arn:aws:s3:::{bucket}", f"arn:aws:s3:::{bucket}/*"]
    owner = Locator(place.options | {"config_kwargs": plain})(place.url).store.fs
    owner.call_s3("create_bucket", Bucket=bucket)
    policy = json.dumps({"Version": "2012-10-17", "Statement": [allowed]})
    owner.call_s3("put_bucket_policy", Bucket=bucket, Policy=policy)
    options = {"storage_options": place.options | {"anon": True, "key": None, "secret": None}}
    place.proxy.fault = fault
    tfrio.write({"id": [1, 2]}, f"s3://{bucket}/a/data.tfrecord", shards=2, **options)
    tfrio.write({"id": [3]}, f"s3://{bucket}/a/data.tfrecord", mode="append", **options)
    for spelling in "a", "a/data.tfrecord", "a/data-*.tfrecord", "a*/d*.tfrecord", "**/d*.tfrecord":
        assert sorted(column(f"s3://{bucket}/{spelling}", **options)) == [1, 2, 3]
    with pytest.raises(OSError, match="injected"):
        tfrio.write({"id": [1]}, f"{place.url}/data.tfrecord", storage_options=place.options)


@pytest.mark.parametrize("place", ["s3", "gs"], indirect=True)
def test_a_requester_pays_for_every_request(place):
    url, options = f"{place.url}/a.tfrecord", place.options | {"requester_pays": True}
    place.proxy.checks_generations = True
    tfrio.write(LARGE, url, shards=1, storage_options=options)
    tfrio.write(LARGE, url, mode="append", storage_options=options)
    assert column(url, storage_options=options) == list(range(12_000)) * 2
    unpaid = [
        (method, path)
        for method, path, headers in place.proxy.requests
        if headers["x-amz-request-payer"] != "requester" and "userProject=test" not in path
    ]
    assert unpaid == []


@only_s3
@pytest.mark.parametrize("header", ["If-Match", "If-None-Match"])
def test_a_server_that_refuses_a_condition_takes_no_append(place, header):
    def fault(method, path):
        sent = (headers for *request, headers in place.proxy.requests[::-1] if request[1] == path)
        return 501 if method == "PUT" and next(sent)[header] else None

    url, options = f"{place.url}/a.tfrecord", {"shards": 1, "storage_options": place.options}
    place.proxy.fault = fault
    tfrio.write({"id": [1]}, url, **options)
    before = place.files()
    with pytest.raises(tfrio.TfrioError, match="no conditional writes"):
        tfrio.write({"id": [2]}, url, mode="append", **options)
    assert place.files() == before


@pytest.mark.parametrize("place", ["s3", "gs", "az"], indirect=True)
def test_appends(place):
    url, options = f"{place.url}/a.tfrecord", {"shards": 1, "storage_options": place.options}
    place.proxy.checks_generations = True
    tfrio.write({"id": [1]}, url, **options)
    for number in 2, 3, 3:
        tfrio.write({"id": [number]}, url, mode="append", append_id=str(number), **options)
    assert column(url, storage_options=place.options) == [1, 2, 3]
    assert column(f"{place.url}/a-*", storage_options=place.options) == [1, 2, 3]


@only_gcs
def test_a_server_that_refuses_a_correct_generation_takes_no_append(place):
    url, options = f"{place.url}/a.tfrecord", {"shards": 1, "storage_options": place.options}
    tfrio.write({"id": [1]}, url, **options)
    before, place.proxy.checks_generations = place.files(), True
    place.proxy.fault = lambda _, path: 412 if re.search("ifGenerationMatch=[1-9]", path) else None
    with pytest.raises(tfrio.TfrioError, match="no conditional writes"):
        tfrio.write({"id": [2]}, url, mode="append", **options)
    assert place.files() == before


@pytest.mark.parametrize("place", ["s3", "gs", "az"], indirect=True)
@pytest.mark.parametrize("shards", [None, 1])
def test_every_request_of_an_upload_is_retried(place, shards, tmp_path, monkeypatch):
    def fault(method, path):
        """Fail each request once, with a status that the clients do not retry by themselves."""
        if method == "GET" or (place.url.startswith("az") and "comp=block" not in path):
            return None
        sent = next(
            headers for *request, headers in place.proxy.requests[::-1] if request[1] == path
        )
        attempts[request := (method, path, sent["Content-Range"])] += 1
        return 507 if attempts[request] == 1 else None

    monkeypatch.setattr(retries, "FIRST_PAUSE", 0.001)
    url, options, attempts = f"{place.url}/a.tfrecord", dict(place.options), collections.Counter()
    if url.startswith("s3"):
        options["config_kwargs"] = {"retries": {"total_max_attempts": 1}}
    place.proxy.fault = fault
    with pytest.warns(UserWarning, match="retrying for up to 500 seconds"):
        tfrio.write(LARGE, url, shards=shards, retry_for=500, storage_options=options)
    tfrio.write(LARGE, tmp_path / "a.tfrecord", shards=shards)
    assert place.files() == snapshot(tmp_path)
    assert len(attempts) >= 3 and min(attempts.values()) >= 2


@pytest.mark.parametrize("place", ["memory", "s3", "gs", "az"], indirect=True)
@pytest.mark.parametrize("size", [0, 5, 5 << 20, (5 << 20) + 1])
def test_a_file_appears_whole_wherever_its_last_part_ends(place, size, monkeypatch):
    monkeypatch.setattr(uploads, "PART_BYTES", 5 << 20)
    file, content = Locator(place.options)(place.url) / "a", np.random.default_rng(0).bytes(size)
    upload = file.store.create(file.path)
    upload.write(content)
    upload.close()
    assert not (file.store.hides_uploads and place.files())
    upload.publish()
    assert place.files() == {"a": content}
    if place.url.startswith("gs") and size > 5:
        stated = [headers["X-Goog-Hash"] for _, _, headers in place.proxy.requests]
        assert stated[-1] == f"crc32c={place.fs.info(file.path)['crc32c']}"


@only_gcs
def test_the_rest_of_a_part_that_gcs_kept_only_half_of_is_sent_again(place, monkeypatch):
    def call(method, url, *arguments, headers=None, data=None, **options):
        if headers and headers.get("Content-Range") == "bytes 0-524287/*":
            headers, data = headers | {"Content-Range": "bytes 0-262143/*"}, data[: 1 << 18]
        return real(method, url, *arguments, headers=headers, data=data, **options)

    monkeypatch.setattr(uploads, "PART_BYTES", 1 << 19)
    file, content = Locator(place.options)(place.url) / "a", np.random.default_rng(0).bytes(600_000)
    real = file.store.fs.call
    monkeypatch.setattr(file.store.fs, "call", call)
    upload = file.store.create(file.path)
    upload.write(content)
    upload.close()
    upload.publish()
    assert place.files() == {"a": content}
    assert "bytes 262144-524287/*" in [h["Content-Range"] for _, _, h in place.proxy.requests]


@only_s3
def test_an_upload_outlasts_an_outage(place):
    outage = iter([503])
    place.proxy.fault = lambda method, path: next(outage, None) if ".part" in path else None
    config = {"config_kwargs": {"retries": {"total_max_attempts": 1}}}
    url, options = f"{place.url}/a.tfrecord", {"storage_options": place.options | config}
    with pytest.warns(UserWarning, match="retrying for up to 50 seconds"):
        tfrio.write({"id": [1]}, url, shards=1, retry_for=50, **options)
    assert column(url, **options) == [1]


@only_s3
def test_look_ups_outlast_an_outage_once_the_store_has_answered(place):
    config = {"config_kwargs": {"retries": {"total_max_attempts": 1}}}
    for answered, seconds in (False, 2), (True, 120):
        folder, outage = Locator(place.options | config)(place.url), [503]
        assert not answered or folder.list() == {}
        place.proxy.fault = lambda method, path, left=outage: left.pop() if left else None
        with pytest.warns(UserWarning, match=f"retrying for up to {seconds} seconds"):
            assert folder.list() == {}
