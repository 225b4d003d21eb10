"""Our own requests to S3 beside botocore's, under every kind of credential. botocore checks their signatures."""

import base64
import contextvars
import json
import pickle
import re
import sys
import zlib
from datetime import UTC, datetime, timedelta
from pathlib import Path
from types import SimpleNamespace

import pytest
from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials

from feedline import StorageError
from feedline.storage.containers.folder import entry_at
from feedline.storage.network import s3
from feedline.storage.network.urls import Access
from support.scripted import Scripted, private_authority, ranged
from support.served import CONTENT, in_forks, read_apart, remote_file

pytestmark = pytest.mark.usefixtures("quick_retries")

URL, KEYS = "s3://bucket/a b/é+~%2F.bin", {"key": "one", "secret": "secret-of-one"}
_SIGNATURE = re.compile(r"Credential=(\w+)/\d+/([\w-]+)/s3/aws4_request, SignedHeaders=(\S+), Signature=(\w+)")
_OF_ONE_REQUEST = {"range", "x-amz-date", "authorization", "amz-sdk-invocation-id", "amz-sdk-request"}
_OF_THE_LIBRARY = {"accept", "proxy-connection"}


class Bucket(Scripted):
    """Holds CONTENT under every key. It also serves as the proxy that leads to it."""

    def __init__(self, certificate=None):
        super().__init__(self._answer, certificate)
        self.region, self.expired, self.headers = "us-east-1", set(), {}

    def reads(self, *, by_botocore):
        return [
            each for each in self.log if each.method == "GET" and by_botocore == ("amz-sdk-request" in each.headers)
        ]

    def _answer(self, asked):
        signed = _SIGNATURE.search(asked.headers.get("authorization", ""))
        if signed:
            key, region, names, signature = signed.groups()
            if region != self.region:
                return 301, {"x-amz-bucket-region": self.region}, _error("PermanentRedirect")
            if key in self.expired:
                return 400, {}, _error("ExpiredToken")
            headers = {name: asked.headers[name] for name in names.split(";")}
            request, signer = AWSRequest(asked.method, asked.target, headers), _signer(key, region)
            request.context["timestamp"] = asked.headers["x-amz-date"]
            if signature != signer.signature(
                signer.string_to_sign(request, signer.canonical_request(request)), request
            ):
                return 403, {}, _error("SignatureDoesNotMatch")
        return ranged(asked, CONTENT, **self.headers)


def _signer(key, region):
    return S3SigV4Auth(Credentials(key, f"secret-of-{key}"), "s3", region)


def _error(code):
    return f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode()


@pytest.fixture
def bucket(monkeypatch):
    monkeypatch.setattr(s3, "_signings", {})  # a port may come up again
    with Bucket() as bucket:
        yield bucket


def check_ours_equal_botocores(bucket, **options):
    read_apart(remote_file(URL, **{"endpoint_url": bucket.url, "skip_instance_cache": True} | options))
    ours, model = bucket.reads(by_botocore=False), bucket.reads(by_botocore=True)[-1]

    def lasting(asked):
        signed = asked.headers.get("authorization", "").rpartition("Signature=")[0]
        return (
            asked.target,
            signed,
            {name: each for name, each in asked.headers.items() if name not in _OF_ONE_REQUEST | _OF_THE_LIBRARY},
        )

    assert list(map(lasting, ours)) == [lasting(model)] * 7
    return model


SSE_C = {"SSECustomerAlgorithm": "AES256", "SSECustomerKey": "k" * 32}


@pytest.mark.parametrize(
    ("options", "header"),
    [
        (KEYS | {"token": "a session"}, "x-amz-security-token"),
        ({"anon": True}, "range"),
        (KEYS | {"requester_pays": True}, "x-amz-request-payer"),
        (KEYS | {"s3_additional_kwargs": SSE_C}, "x-amz-server-side-encryption-customer-key-md5"),
        ({"client_kwargs": {"aws_access_key_id": "one", "aws_secret_access_key": "secret-of-one"}}, "authorization"),
    ],
)
@pytest.mark.sampled(5)
def test_options(bucket, options, header):
    assert header in check_ours_equal_botocores(bucket, **options).headers


@pytest.mark.slow
def test_a_profile_and_a_bucket_in_another_region(bucket, monkeypatch):
    Path("keys").write_text("[lab]\naws_access_key_id = two\naws_secret_access_key = secret-of-two\n")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(Path("keys").absolute()))
    bucket.region = "eu-west-3"
    assert re.search("=two/.*/eu-west-3/", check_ours_equal_botocores(bucket, profile="lab").headers["authorization"])


@pytest.mark.slow
@pytest.mark.parametrize("named_by", ["the environment", "options"])
def test_a_virtual_host_behind_a_proxy(bucket, named_by, monkeypatch):
    config = {"s3": {"addressing_style": "virtual"}}
    if named_by == "options":
        config["proxies"] = {"http": bucket.url}
    else:
        monkeypatch.setenv("http_proxy", bucket.url)
    endpoint = f"http://s3.localhost:{bucket.server_port}"
    model = check_ours_equal_botocores(bucket, endpoint_url=endpoint, config_kwargs=config, **KEYS)
    assert model.target.startswith("http://bucket.s3.localhost:")


@pytest.mark.slow
@pytest.mark.parametrize("named_by", ["AWS_CA_BUNDLE", "options"])
def test_a_private_authority(named_by, monkeypatch):
    authority, issued = private_authority(".")
    with Bucket(issued) as bucket:
        with pytest.raises(StorageError, match="a certificate is not accepted.*AWS_CA_BUNDLE"):
            remote_file(URL, endpoint_url=bucket.url, **KEYS)
        if named_by == "options":
            check_ours_equal_botocores(bucket, client_kwargs={"verify": authority}, **KEYS)
        else:
            monkeypatch.setenv(named_by, authority)
            check_ours_equal_botocores(bucket, **KEYS)


@pytest.mark.slow
@pytest.mark.parametrize("config", [{"signature_version": "s3"}, {"connector_args": {"keepalive_timeout": 5}}])
def test_botocore_makes_the_requests_that_we_cannot_reproduce(bucket, config):
    read_apart(remote_file(URL, endpoint_url=bucket.url, config_kwargs=config, **KEYS))
    assert (len(bucket.reads(by_botocore=True)), bucket.reads(by_botocore=False)) == (8, [])


@pytest.mark.slow
@pytest.mark.parametrize("renewed", ["in time", "when refused"])
def test_keys_that_expire(bucket, renewed, monkeypatch):
    def issue(key):
        soon = (datetime.now(UTC) + timedelta(minutes=5)).isoformat()  # so that botocore asks again at each use
        keys = {"AccessKeyId": key, "SecretAccessKey": f"secret-of-{key}", "SessionToken": f"hush-{key}"}
        Path("issued").write_text(json.dumps(keys | {"Version": 1, "Expiration": soon}))

    issue("one")
    printer = f'"{sys.executable}" -S -c "print(open(\'issued\').read())"'
    Path("config").write_text(f"[default]\ncredential_process = {printer}\n")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(Path("config").absolute()))
    file = remote_file(URL, endpoint_url=bucket.url, skip_instance_cache=True)
    read_apart(file)
    issue("two")
    if renewed == "in time":
        now = s3.time.monotonic
        monkeypatch.setattr(s3, "time", SimpleNamespace(monotonic=lambda: now() + s3.SECONDS_OF_A_SIGNER))
    else:
        bucket.expired.add("one")
        read_apart(file)
    bucket.log.clear()
    read_apart(file)
    assert {asked.headers["x-amz-security-token"] for asked in bucket.log} == {"hush-two"}
    assert len(bucket.reads(by_botocore=True)) <= 1 and b"hush" not in pickle.dumps(file)


def test_forks_need_no_botocore_and_a_whole_files_checksum_counts(bucket):
    file = remote_file(URL, endpoint_url=bucket.url, **KEYS)
    file.read(0, 1)
    in_forks(2, lambda: read_apart(file))
    bucket.headers = {"x-amz-checksum-crc32": base64.b64encode(zlib.crc32(CONTENT).to_bytes(4)).decode()}
    assert entry_at(file.path).read() == CONTENT
    bucket.headers = {"x-amz-checksum-crc32": "AAAAAA=="}
    with pytest.raises(StorageError, match="does not match its checksum"):
        entry_at(file.path).read()
    assert len(bucket.reads(by_botocore=True)) == 1


@pytest.mark.slow
def test_requests_leave_nothing_of_their_source_in_the_event_loop(bucket, monkeypatch):
    seen, note = [], s3._note_sent
    monkeypatch.setattr(s3, "_note_sent", lambda **given: seen.extend(contextvars.copy_context()) or note(**given))
    with Access().in_force(None):
        remote_file(URL, endpoint_url=bucket.url, **KEYS).read(0, 1)
    assert "access" not in {variable.name for variable in seen} and seen
