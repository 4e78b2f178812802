"""Buckets, against MinIO. The relay plays the answers that MinIO cannot be made to give."""

import json
import socket
import sys
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from botocore.session import Session

from benchmarks.synthetic import write_llama
from screener.core.errors import (
    AccessDeniedError,
    ChangedError,
    CredentialsError,
    GoneError,
    NotFoundError,
    SourceUnavailableError,
    UnsupportedError,
    UsageError,
)
from screener.sources.buckets.source import BucketScanner
from screener.sources.buckets.urls import join_url, split_url
from screener.sources.registry import open_folder
from screener.sources.targets import expand, resolve
from tests.support.daemons import checkpoint_files, write_checkpoint
from tests.support.hub_buckets import HubWithBuckets
from tests.support.layouts import SAVES
from tests.support.s3 import KEY, SECRET

QUICKLY = ("--depth", "weights", "--db", ":memory:", "--format", "json")
WEIGHTS = {"model.safetensors": b"0123456789"}


def read(target, start=1, stop=4):
    with open_folder(resolve(target)) as folder:
        return folder.files["model.safetensors"].read(start, stop)


def test_every_command_says_of_a_bucket_what_it_says_of_a_folder(cli, s3):
    for step in (0, 9, 10):
        write_checkpoint("top/sft" if step else "top/base", step, nan=step == 10)
    s3.upload(s3.url, Path("top"))

    def outputs(top):
        base, run = f"{top}/base/checkpoint-0", f"{top}/sft"
        checked = cli("check", run, "--base", base, *QUICKLY).json
        ranked = cli("rank", run, *QUICKLY).out
        changes = cli("diff", base, f"{run}/checkpoint-9/model.safetensors", *QUICKLY[:4]).out
        assert f"{run}/checkpoint-9" in ranked
        keys = ("checkpoint", "step", "verdict", "base", "metrics")
        said = json.dumps([[each[key] for key in keys] for each in checked]) + changes
        return [each["verdict"] for each in checked], said.replace(f"{top}/", "").split()

    on_disk = outputs("top")
    assert outputs(s3.url) == on_disk
    assert on_disk[0] == ["ok", "critical"]


@pytest.mark.slow
def test_what_real_trainers_wrote_reads_the_same_from_a_bucket(cli, s3):
    runs = ["litgpt-llama", "megatron-llama", "olmo-llama", "torchtitan-llama", "verl-fsdp2"]
    for run in runs:
        s3.upload(f"{s3.url}/{run}", SAVES / run)
    remote = cli("check", s3.url, *QUICKLY).json
    local = cli("check", *(SAVES / run for run in runs), *QUICKLY).json
    assert [each["step"] for each in remote] == [20] * len(runs)
    assert all(each["metrics"]["body_norm"] for each in remote)
    assert [each["metrics"] for each in remote] == [each["metrics"] for each in local]


def test_only_the_weights_are_fetched(cli, s3):
    s3.upload(f"{s3.url}/checkpoint-1", checkpoint_files(1) | {"optimizer.pt": b"x" * 100})
    s3.relay.requests.clear()
    assert cli("check", s3.url, *QUICKLY).code == 0
    reads = [head.lower() for head in s3.relay.requests if "checkpoint-1/" in head.split("?")[0]]
    assert reads
    assert all("range: bytes=" in head and "optimizer" not in head for head in reads)


@pytest.mark.slow
def test_tensors_of_many_requests_cross_once_and_in_order(cli, s3):
    size = write_llama(Path("m"), rows=20_000, width=128, layers=1, inner=17_000)
    s3.upload(f"{s3.url}/m", Path("m"))
    s3.relay.bytes_sent = 0
    (remote,), (local,) = (cli("check", at, *QUICKLY).json for at in (f"{s3.url}/m", "m"))
    assert remote["metrics"] == local["metrics"]
    assert remote["bytes_read"] == local["bytes_read"]
    assert size < s3.relay.bytes_sent < 1.05 * size


@pytest.mark.parametrize("name", ["a b+c", "100%25 é 模型", "x#y?z=1&w", "[a]*{b}~'\"<>", "k:v@1"])
def test_odd_keys(s3, name):
    s3.upload(f"{s3.url}/{name}/checkpoint-1", WEIGHTS)
    (location,) = expand(s3.url)
    assert (location.run, location.step) == (f"{s3.url}/{name}", 1)
    assert read(location.name) == b"123"


def test_folder_markers_and_namesakes_are_no_checkpoints(s3):
    s3.upload(s3.url, {f"{run}/checkpoint-1/model.safetensors": b"x" for run in ("a", "ab")})
    direct = Session().create_client("s3", endpoint_url=s3.endpoint)
    for marker in ("a/", "a/checkpoint-1/", "a/checkpoint-2/", "a/checkpoint-1/logs/"):
        direct.put_object(Bucket=s3.url.removeprefix("s3://"), Key=marker)
    assert [each.name for each in expand(f"{s3.url}/a/")] == [f"{s3.url}/a/checkpoint-1"]


def test_a_key_that_no_folder_could_hold_hides_nothing_else(s3, caplog):
    """MinIO refuses such keys, and S3 takes them."""
    s3.upload(f"{s3.url}/run/checkpoint-1", WEIGHTS)
    prefixes = "".join(
        f"<CommonPrefixes><Prefix>run/{name}/</Prefix></CommonPrefixes>"
        for name in ("", "checkpoint-1")
    )
    listing = f"<ListBucketResult><IsTruncated>false</IsTruncated>{prefixes}</ListBucketResult>"
    s3.relay.intercept = lambda head: "delimiter" in head and (200, listing)
    assert [each.step for each in expand(f"{s3.url}/run")] == [1]
    assert f"Skipping {s3.url}/run/, which has a doubled slash" in caplog.text


@pytest.mark.slow
def test_a_listing_of_several_pages(s3):
    names = [f"model_world_size_1005_rank_{rank}.pt" for rank in range(1005)]
    store = s3.store(s3.url)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda name: store.put(f"a/global_step_1/{name}", b"x"), names))
    (sighting,) = BucketScanner(s3.url).scan().sightings
    assert sighting.size_bytes == 1005


def test_a_read_is_of_the_version_that_was_listed(s3):
    s3.upload(f"{s3.url}/m", WEIGHTS)
    with open_folder(resolve(f"{s3.url}/m")) as folder:
        file = folder.files["model.safetensors"]
        assert file.read_spans([(7, 9), (1, 2), (3, 3)]) == [b"78", b"1", b""]
        s3.upload(f"{s3.url}/m", {"model.safetensors": b"9876543210"})
        with pytest.raises(ChangedError):
            file.read(1, 2)
        s3.delete(f"{s3.url}/m")
        with pytest.raises(GoneError):
            file.read(1, 2)


def test_a_shared_tokenizer_counts_by_its_content(s3):
    def fingerprint(tokenizer, **how):
        s3.store(s3.url).put("run/tokenizer.json", tokenizer, **how)
        return BucketScanner(s3.url).scan().sightings[0].fingerprint

    s3.upload(f"{s3.url}/run/checkpoint-1", WEIGHTS)
    # An upload in parts gives the same bytes another ETag.
    assert fingerprint(b"same") == fingerprint(b"same", use_multipart=True) != fingerprint(b"else")


def test_what_is_missing_is_named(s3):
    s3.upload(f"{s3.url}/sft", WEIGHTS)
    with pytest.raises(NotFoundError, match="Did you mean 'sft'"):
        resolve(f"{s3.url}/stf")
    with pytest.raises(NotFoundError, match="There is no bucket s3://nowhere"):
        resolve("s3://nowhere/sft")


def test_an_outage_is_not_blamed_on_the_login(s3, monkeypatch):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        monkeypatch.setenv("GOOGLE_BASE_URL", f"http://127.0.0.1:{unheard.getsockname()[1]}")
        monkeypatch.setenv("GOOGLE_SKIP_SIGNATURE", "true")
        with pytest.raises(SourceUnavailableError, match=r"Cannot reach .*connection refused"):
            resolve("gs://lab/profile-credentials")


def test_a_kind_of_google_credentials_that_cannot_be_used_is_named(s3, monkeypatch):
    Path("google.json").write_text('{"type": "external_account"}')
    monkeypatch.setenv("GOOGLE_BASE_URL", s3.relay.endpoint)
    monkeypatch.setenv("GOOGLE_SKIP_SIGNATURE", "true")
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", "google.json")
    with pytest.raises(CredentialsError, match=r"google\.json holds .* type external_account"):
        resolve("gs://lab/run")


def test_throttling_is_sat_out_and_then_reported(s3):
    s3.upload(f"{s3.url}/m", WEIGHTS)
    s3.relay.fail(503, "SlowDown", times=4, matching="GET")
    assert read(f"{s3.url}/m") == b"123"
    s3.relay.fail(503, "SlowDown", matching="GET")
    with pytest.raises(SourceUnavailableError, match=r"throttling.*SlowDown") as caught:
        read(f"{s3.url}/m")
    assert caught.value.retry_after


@pytest.mark.parametrize("matching", ["list-type", "model.safetensors"])
@pytest.mark.parametrize(
    ("status", "code", "kind"),
    [
        (400, "ExpiredToken", CredentialsError),
        (403, "InvalidAccessKeyId", CredentialsError),
        (403, "AccessDenied", AccessDeniedError),
        (403, "InvalidObjectState", UnsupportedError),
        (500, "InternalError", SourceUnavailableError),
    ],
)
@pytest.mark.slow
def test_a_refusal_is_named_without_the_answers_body(s3, matching, status, code, kind):
    s3.upload(f"{s3.url}/m", WEIGHTS)
    s3.relay.fail(status, code, matching=matching)
    with pytest.raises(kind) as caught:
        read(f"{s3.url}/m")
    assert type(caught.value) is kind
    assert KEY not in "".join(traceback.format_exception(caught.value))


def test_a_profile_is_used_and_read_again_once_it_is_refused(s3, monkeypatch):
    def write_profile(secret):
        Path("keys").write_text(
            f"[lab]\naws_access_key_id = {KEY}\naws_secret_access_key = {secret}\n"
        )

    s3.upload(f"{s3.url}/m", WEIGHTS)
    Path("config").write_text(f"[profile lab]\nendpoint_url = {s3.relay.endpoint}\n")
    write_profile("out-of-date")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", "keys")
    monkeypatch.setenv("AWS_CONFIG_FILE", "config")
    monkeypatch.setenv("AWS_PROFILE", "lab")
    for variable in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(variable)
    with pytest.raises(CredentialsError, match="SignatureDoesNotMatch"):
        read(f"{s3.url}/m")
    write_profile(SECRET)
    assert read(f"{s3.url}/m") == b"123"
    monkeypatch.setenv("AWS_PROFILE", "lbb")
    s3.relay.fail(400, "ExpiredToken")
    with pytest.raises(CredentialsError, match="ProfileNotFound"):
        read(f"{s3.url}/m")


def test_google_cloud_storage_through_its_s3_dialect(s3, monkeypatch):
    """A stand-in: MinIO, with the bucket open to all, since it knows no OAuth."""
    name = s3.url.removeprefix("s3://")
    rule = {"Effect": "Allow", "Principal": {"AWS": ["*"]}, "Action": ["s3:*"]}
    policy = {
        "Version": "2012-10-17",
        "Statement": [rule | {"Resource": [f"arn:aws:s3:::{name}*"]}],
    }
    direct = Session().create_client("s3", endpoint_url=s3.endpoint)
    direct.put_bucket_policy(Bucket=name, Policy=json.dumps(policy))
    s3.upload(f"{s3.url}/run/checkpoint-1", WEIGHTS)
    monkeypatch.setenv("GOOGLE_BASE_URL", s3.relay.endpoint)
    monkeypatch.setenv("GOOGLE_SKIP_SIGNATURE", "true")
    assert read(f"gs://{name}/run") == b"123"

    for variable in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(variable)
    assert read(f"{s3.url}/run") == b"123"  # A public bucket needs no login.


def test_a_hub_bucket(cli):
    with HubWithBuckets(page_size=2) as hub:
        for step in (1, 10, 2):
            files = checkpoint_files(step, nan=step == 10).items()
            hub.upload("o/b", {f"my run/checkpoint-{step}/{name}": data for name, data in files})
        checked = cli("check", "https://huggingface.co/buckets/o/b/tree/my%20run", *QUICKLY).json
        assert [(each["checkpoint"], each["verdict"]) for each in checked] == [
            (f"hf://buckets/o/b/my run/checkpoint-{step}", verdict)
            for step, verdict in ((1, "ok"), (2, "ok"), (10, "critical"))
        ]
        with open_folder(resolve(checked[0]["checkpoint"])) as folder:
            hub.upload("o/b", {"my run/checkpoint-1/model.safetensors": b"other"})
            with pytest.raises(ChangedError):
                folder.files["model.safetensors"].read(1, 2)


@pytest.mark.parametrize(
    ("typed", "meant"),
    [("s3://b", "s3://b"), ("S3A://b/x/", "s3://b/x"), ("gcs://b/a%20b", "gs://b/a%20b")],
)
def test_spellings(typed, meant):
    assert join_url(*split_url(typed)) == meant


@pytest.mark.parametrize("url", ["s3://", "hf://buckets/o", "s3://b/a//c", "s3://b/../c"])
def test_a_url_that_names_nothing_is_refused(url):
    with pytest.raises(UsageError):
        split_url(url)


@pytest.mark.parametrize(
    "url",
    [
        "s3://id:hunter/22@b/run",
        "az://c/run?sv=1&sig=hunter",
        "https://127.0.0.1/b/run?X-Amz-Security-Token=hunter",
    ],
)
def test_a_secret_in_a_url_is_refused_and_not_repeated(cli, s3, url):
    for command in (["check"], ["watch", "--once", "--dir"], ["watch", "--dir", ".", "--base"]):
        refused = cli(*command, url)
        assert refused.code == 2
        assert "hunter" not in refused.out + refused.err
        assert "Put it in the environment" in refused.err


def test_a_missing_extra_gives_its_command(cli, s3, monkeypatch):
    monkeypatch.setitem(sys.modules, "obstore", None)
    monkeypatch.delitem(sys.modules, "screener.sources.buckets.clouds", raising=False)
    assert "pip install 'obstore" in cli("check", s3.url).err
