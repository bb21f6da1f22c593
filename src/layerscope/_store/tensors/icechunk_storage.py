"""Points Icechunk at a run's folder, given obstore's option names."""

import os
from collections.abc import Mapping
from typing import Any

from layerscope._errors import UsageError
from layerscope._store.folder import Folder
from layerscope._store.tensors.icechunk_calls import icechunk

# Icechunk wants a prefix to itself.
REPOSITORY = "icechunk"
_PREFIXES = ("aws_", "google_", "azure_storage_", "azure_")
_S3_VARIABLES = (
    *("AWS_ENDPOINT", "AWS_ENDPOINT_URL", "AWS_REGION", "AWS_DEFAULT_REGION", "AWS_ALLOW_HTTP"),
    *("AWS_SKIP_SIGNATURE", "AWS_VIRTUAL_HOSTED_STYLE_REQUEST"),
)
_SYNONYMS = {
    "endpoint_url": "endpoint",
    "default_region": "region",
    "service_account_path": "service_account",
    "master_key": "access_key",
    "account_key": "access_key",
    "sas_key": "sas_token",
    "bearer_token": "token",
    "session_token": "token",
}


def open_storage(folder: Folder, within: str = REPOSITORY) -> icechunk.Storage:
    if not folder.remote:
        return icechunk.local_filesystem_storage(os.path.join(folder.path, within))
    scheme, _, place = folder.path.partition("://")
    bucket, _, prefix = place.partition("/")
    prefix = f"{prefix.strip('/')}/{within}".strip("/")
    options = _plain(folder.storage_options)
    if scheme == "s3":
        return icechunk.s3_storage(bucket=bucket, prefix=prefix, **_s3_arguments(options))
    if scheme == "gs":
        return icechunk.gcs_storage(bucket=bucket, prefix=prefix, **_gcs_arguments(options))
    return icechunk.azure_storage(container=bucket, prefix=prefix, **_azure_arguments(options))


def _plain(options: Mapping[str, Any]) -> dict[str, str]:
    """Return one spelling of each option, with its value as text."""
    plain: dict[str, str] = {}
    for name, value in options.items():
        if isinstance(value, str | int | float):
            key = name.lower()
            key = key.removeprefix(next((p for p in _PREFIXES if key.startswith(p)), ""))
            text = str(value).lower() if isinstance(value, bool) else str(value)
            plain[_SYNONYMS.get(key, key)] = text
        elif name == "credential_provider":
            raise UsageError(
                'store="icechunk" cannot use a credential_provider. Give keys in storage_options, '
                "or in the environment."
            )
    return plain


def _is_set(value: str | None) -> bool:
    return str(value).lower() in ("true", "1", "yes", "y", "on")


def _s3_arguments(given: dict[str, str]) -> dict[str, Any]:
    # Icechunk's S3 client is not obstore's, and would read these differently or not at all.
    options = _plain({key: os.environ[key] for key in _S3_VARIABLES if key in os.environ}) | given
    endpoint = options.get("endpoint")
    arguments = {
        "region": options.get("region", "us-east-1"),
        "endpoint_url": endpoint,
        "allow_http": _is_set(options.get("allow_http")) or str(endpoint).startswith("http://"),
        "force_path_style": not _is_set(options.get("virtual_hosted_style_request")),
        "requester_pays": _is_set(options.get("request_payer")),
    }
    if _is_set(options.get("skip_signature")):
        return arguments | {"anonymous": True}
    if "access_key_id" not in options:
        return arguments | {"from_env": True}
    return arguments | {
        "access_key_id": options["access_key_id"],
        "secret_access_key": options.get(
            "secret_access_key", os.environ.get("AWS_SECRET_ACCESS_KEY")
        ),
        "session_token": options.get("token"),
    }


def _gcs_arguments(options: dict[str, str]) -> dict[str, Any]:
    if _is_set(options.pop("skip_signature", None)):
        return {"anonymous": True, "config": options}
    names = {
        "service_account": "service_account_file",
        "service_account_key": "service_account_key",
        "application_credentials": "application_credentials",
        "token": "bearer_token",
    }
    return _credentials(options, names)


def _azure_arguments(options: dict[str, str]) -> dict[str, Any]:
    account = options.pop("account_name", os.environ.get("AZURE_STORAGE_ACCOUNT_NAME"))
    if account is None:
        raise UsageError("An az:// run needs account_name in storage_options.")
    names = {"access_key": "access_key", "sas_token": "sas_token", "token": "bearer_token"}
    return {"account": account, **_credentials(options, names)}


def _credentials(options: dict[str, str], names: dict[str, str]) -> dict[str, Any]:
    """Split off the one credential that Icechunk takes. The rest goes to its client as it is."""
    found = [{names[name]: options[name]} for name in names if name in options]
    config = {name: value for name, value in options.items() if name not in names}
    return {"config": config, **(found[0] if found else {"from_env": True})}
