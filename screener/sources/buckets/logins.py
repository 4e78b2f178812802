"""Connects to a cloud with the credentials that its own tools would use."""

import json
import os
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

from botocore import UNSIGNED
from botocore.config import Config
from botocore.exceptions import ClientError
from botocore.session import Session
from obstore.store import AzureStore, GCSStore, S3Store

from screener.core.errors import CredentialsError, UsageError

# The library's default of 30 s in all would fail a slow link; a stalled one fails as on the Hub.
_CLIENT = {"allow_http": True, "connect_timeout": "10s", "read_timeout": "20s", "timeout": "30m"}
# Throttling and 5xx get 10 s or so. What lasts longer is an outage, which callers wait out.
RETRIES: dict[str, Any] = {
    "max_retries": 6,
    "retry_timeout": timedelta(seconds=30),
    "backoff": {
        "init_backoff": timedelta(seconds=0.3),
        "max_backoff": timedelta(seconds=5),
        "base": 3,
    },
}
# botocore's keys last at least this long, and obstore asks again when five minutes are left.
_KEYS_LAST = timedelta(minutes=10)

_GOOGLE_TYPES = ("service_account", "authorized_user")

ADVICE = {
    "s3": "Run `aws sso login`, or set AWS_PROFILE or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY.",
    "gs": "Run `gcloud auth application-default login`, or set GOOGLE_APPLICATION_CREDENTIALS.",
    "az": "Set AZURE_STORAGE_KEY or AZURE_STORAGE_SAS_TOKEN, "
    "or run `az login` and set AZURE_USE_AZURE_CLI=true.",
}


@dataclass(frozen=True)
class Login:
    store: S3Store | GCSStore | AzureStore
    anonymous: bool = False
    aws: Any = None
    """botocore's client, which can list the keys that obstore rejects."""


def log_in(scheme: str, bucket: str) -> Login:
    options: dict[str, Any] = {"client_options": _CLIENT, "retry_config": RETRIES}
    if scheme == "s3":
        return _aws(bucket, options)
    if scheme == "gs":
        _refuse_unread_google_file()
        return Login(GCSStore(bucket, **options))
    return Login(AzureStore(bucket, **_azure_settings(), **options))


def _aws(bucket: str, options: dict[str, Any]) -> Login:
    """obstore reads no profile, SSO login or config file, and finds no region. botocore does."""
    session = Session()
    anonymous = session.get_credentials() is None
    signing = {"signature_version": UNSIGNED} if anonymous else {}
    config = Config(connect_timeout=10, read_timeout=20, retries={"max_attempts": 1}, **signing)
    client = session.create_client("s3", config=config)
    try:
        reply = client.head_bucket(Bucket=bucket)
    except ClientError as error:  # A refusal names the region too, and only a prefix may be ours.
        reply = error.response
    region = reply["ResponseMetadata"]["HTTPHeaders"].get("x-amz-bucket-region")
    if region and region != client.meta.region_name:
        client = session.create_client("s3", region, config=config)
    endpoint = client.meta.endpoint_url
    if virtual := (client.meta.config.s3 or {}).get("addressing_style") == "virtual":
        endpoint = endpoint.replace("://", f"://{bucket}.", 1)
    store = S3Store(
        bucket,
        endpoint=endpoint,
        region=client.meta.region_name.replace("aws-global", "us-east-1"),
        virtual_hosted_style_request=virtual,
        **options | ({"skip_signature": True} if anonymous else {"credential_provider": _aws_keys}),
    )
    return Login(store, anonymous, client)


def _aws_keys() -> Any:
    """Use a new session, which sees a credentials file that has been written again."""
    keys = Session().get_credentials().get_frozen_credentials()
    return {
        "access_key_id": keys.access_key,
        "secret_access_key": keys.secret_key,
        "token": keys.token,
        "expires_at": datetime.now(UTC) + _KEYS_LAST,
    }


def _refuse_unread_google_file() -> None:
    """obstore would call such a file wrong, although Google's own tools accept it."""
    usual = Path.home() / ".config/gcloud/application_default_credentials.json"
    path = os.environ.get("GOOGLE_APPLICATION_CREDENTIALS") or usual
    if any(name.startswith("GOOGLE_SERVICE_ACCOUNT") for name in os.environ):
        return
    with suppress(OSError, ValueError, LookupError, TypeError):
        if (kind := json.loads(Path(path).read_bytes())["type"]) not in _GOOGLE_TYPES:
            raise CredentialsError(
                f"{path} holds Google credentials of type {kind!s:.40}, which screener cannot use. "
                "Use a service account's key, or run `gcloud auth application-default login`."
            )


def _azure_settings() -> dict[str, Any]:
    """Read the az command's variables. obstore reads the rest itself."""
    pairs = os.environ.get("AZURE_STORAGE_CONNECTION_STRING", "").split(";")
    stated = {name.strip(): value.strip() for name, _, value in (p.partition("=") for p in pairs)}
    settings = {
        "account_name": stated.get("AccountName")
        or os.environ.get("AZURE_STORAGE_ACCOUNT")
        or os.environ.get("AZURE_STORAGE_ACCOUNT_NAME"),
        "account_key": stated.get("AccountKey") or os.environ.get("AZURE_STORAGE_KEY"),
        "sas_key": stated.get("SharedAccessSignature"),
        "endpoint": stated.get("BlobEndpoint"),
    }
    if settings["endpoint"] and not settings["account_name"]:  # As the portal writes a SAS's.
        settings["account_name"] = str(settings["endpoint"]).partition("://")[2].partition(".")[0]
    if not settings["account_name"]:
        raise UsageError("az:// needs a storage account. Set AZURE_STORAGE_ACCOUNT.")
    return {key: value for key, value in settings.items() if value}
