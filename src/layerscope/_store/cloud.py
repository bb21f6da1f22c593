"""Turns a URL and its storage options into obstore clients."""

import os
import re
from collections.abc import Mapping
from datetime import timedelta
from typing import Any
from urllib.parse import urlsplit

from obstore.exceptions import BaseError, UnknownConfigurationKeyError
from obstore.store import AzureStore, GCSStore, S3Store

from layerscope._errors import StorageError, UnsupportedError, UsageError, did_you_mean

Client = S3Store | GCSStore | AzureStore

_CLIENTS: dict[str, Any] = {"s3": S3Store, "gs": GCSStore, "az": AzureStore}
_ENVIRONMENT_PREFIXES = {"s3": "aws_", "gs": "google_", "az": "azure_"}
_HTTP_OPTIONS = re.findall(
    r"\w+",
    """allow_http allow_invalid_certificates connect_timeout default_content_type default_headers
    http1_only http2_only http2_keep_alive_interval http2_keep_alive_timeout
    http2_keep_alive_while_idle pool_idle_timeout pool_max_idle_per_host proxy_url
    proxy_ca_certificate proxy_excludes root_certificate randomize_addresses read_timeout timeout
    user_agent""",
)
# Only for suggestions: obstore decides what is valid, and knows more names and aliases.
_COMMON_OPTIONS = {
    "s3": """endpoint region access_key_id secret_access_key session_token skip_signature
    virtual_hosted_style_request request_payer server_side_encryption sse_kms_key_id role_arn""",
    "gs": "service_account service_account_key application_credentials base_url skip_signature",
    "az": """account_name account_key sas_key token client_id client_secret tenant_id endpoint
    use_azure_cli use_emulator skip_signature""",
}
_AWS_CREDENTIAL = re.compile("access_key|web_identity|container_credentials|skip_signature")


class Cloud:
    """Where a run lies in an object store, and how to reach it."""

    def __init__(self, url: str, storage_options: Mapping[str, Any]) -> None:
        scheme, _, rest = url.partition("://")
        self.scheme = scheme.lower()
        self.bucket, _, prefix = rest.partition("/")
        self.prefix = prefix.strip("/")
        if not re.fullmatch(r"[\w.-]+", self.bucket, re.ASCII):
            raise UsageError(
                f"The URL must start with a bucket's name, as in {self.scheme}://bucket/runs/a. "
                "An endpoint and keys go in storage_options."
            )
        self.url = f"{self.scheme}://{self.bucket}/{self.prefix}".rstrip("/")
        self.options = _flatten(storage_options)
        start = _ENVIRONMENT_PREFIXES[self.scheme]
        inherited = {k.lower(): v for k, v in os.environ.items() if k.lower().startswith(start)}
        self._settings = inherited | self.options
        self._check_settings()

    def client(self, timeout: float, *, insist: bool = False) -> Client:
        """Return a client that never retries. A user's own timeout wins, unless we ``insist``."""
        http = {key: value for key, value in self.options.items() if key in _HTTP_OPTIONS}
        limit = {"timeout": timedelta(seconds=timeout)}
        try:
            client: Client = _CLIENTS[self.scheme](
                self.bucket,
                prefix=self.prefix or None,
                config={key: value for key, value in self.options.items() if key not in http},
                client_options=http | limit if insist else limit | http,
                retry_config={"max_retries": 0},
            )
        except UnknownConfigurationKeyError as error:
            raise self._unknown_option(str(error)) from None
        except (BaseError, TypeError, ValueError) as error:
            raise UsageError(
                f"Cannot use {self.url} with these storage_options: {self.describe(error)}."
            ) from None
        return client

    def describe(self, error: Exception) -> str:
        """Return the gist of an error from obstore, without any secret that it repeats."""
        summary, _, details = str(error).partition("Debug source:")
        if code := re.search(r"<Code>(\w+)</Code>", summary):
            return f"the store answered {code[1]}"
        cause = re.search(r"ConnectionRefused|TimedOut|dns error|InvalidCertificate", details)
        summary += f" ({cause[0]})" if cause else ""
        for key, value in sorted(self._settings.items(), key=lambda item: -len(str(item[1]))):
            if isinstance(value, str) and len(value) > 5:
                summary = summary.replace(value, f"<{key}>")
        return " ".join(re.sub(r"\?\S+", "", summary).split()).rstrip(".:")[:400]

    def _check_settings(self) -> None:
        # obstore panics on text that cannot go into a request.
        for key, value in self._settings.items():
            if not isinstance(value, str) or not value:
                continue
            if re.search(r"(access_key_id|token|region)$", key) and re.search(r"[^!-~]", value):
                raise UsageError(f"{key} holds a space, a line break or another odd character.")
            if re.fullmatch(r"(aws_|azure_(storage_)?|google_)?(endpoint(_url)?|base_url)", key):
                if not _is_web_address(value):
                    raise UsageError(f"{key} must be a URL, such as https://host:9000.")
                if value.lower().startswith("http://"):
                    self.options.setdefault("allow_http", True)

    def check_credentials(self) -> None:
        """With no keys, obstore asks EC2's metadata service even where that is turned off."""
        turned_off = self._settings.get("aws_ec2_metadata_disabled", "").lower() == "true"
        given = (key for key, value in self._settings.items() if value not in (False, "false", ""))
        if turned_off and not any(map(_AWS_CREDENTIAL.search, given)):
            raise StorageError(
                f"There are no credentials for {self.url}. Set AWS_ACCESS_KEY_ID and "
                "AWS_SECRET_ACCESS_KEY, or give access_key_id and secret_access_key in "
                "storage_options; for a public bucket, give skip_signature=True."
            )

    def _unknown_option(self, message: str) -> UsageError:
        named = re.search(r"key: '(.*?)'", message)
        key = named[1] if named else ""
        common = _COMMON_OPTIONS[self.scheme].split()
        return UsageError(
            f"Unknown storage option {key!r} for {self.scheme}://."
            f"{did_you_mean(key, [*common, *_HTTP_OPTIONS])} Options take obstore's names, "
            f"such as {', '.join(common[:4])}."
        )


def _flatten(options: Mapping[str, Any]) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in options.items():
        if not isinstance(key, str):
            raise UnsupportedError(f"A storage option's name is a str, not {type(key).__name__}.")
        if key in ("client_options", "config") and isinstance(value, Mapping):
            flat |= _flatten(value)
        elif value is not None:
            name = key.lower()
            flat["allow_http" if name == "aws_allow_http" else name] = _plain(name, value)
    return flat


def _plain(name: str, value: object) -> object:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, int | float) and not isinstance(value, bool):
        return f"{round(value * 1000)}ms" if name.endswith("timeout") else str(value)
    return value


def _is_web_address(text: str) -> bool:
    try:
        parts = urlsplit(text)
        located = bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False
    plain = re.fullmatch(r"[\w.~:/@%\[\]-]+", text, re.ASCII)
    return located and parts.scheme in ("http", "https") and bool(plain)
