"""Reads the server's settings from `TIDEGATE_*` environment variables."""

import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    AliasChoices,
    BeforeValidator,
    Field,
    ValidationError,
    ValidationInfo,
    field_validator,
)
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from tidegate._core.addresses import Network, parse_networks
from tidegate._core.errors import TidegateError, invalid_fields
from tidegate._core.operations import OnFailure
from tidegate._counters.opening import is_redis_url, open_store
from tidegate._server.db.urls import check_database_url
from tidegate._server.logs import LogFormat

_PREFIX = "TIDEGATE_"
_MAX_RETRIES = 100
_MAX_DELAY = 7 * 86_400


def _networks(value: Any) -> Any:
    return parse_networks(value.split(",")) if isinstance(value, str) else value


def _delays(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    try:
        delays = tuple(float(part) for part in value.split(",") if part.strip())
        if len(delays) <= _MAX_RETRIES and all(0 <= each <= _MAX_DELAY for each in delays):
            return delays
    except ValueError:
        pass
    raise ValueError(
        f"must be up to {_MAX_RETRIES} comma-separated numbers of seconds, "
        f"each from 0 to {_MAX_DELAY:,}, such as 5,300,1800"
    )


Networks = Annotated[tuple[Network, ...], NoDecode, BeforeValidator(_networks)]
Delays = Annotated[tuple[float, ...], NoDecode, BeforeValidator(_delays)]


class Settings(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix=_PREFIX,
        env_ignore_empty=True,
        frozen=True,
        str_strip_whitespace=True,
        validate_by_name=True,
    )

    data_dir: Path = Field(
        Path("tidegate-data"),
        description="The folder for the SQLite database and the saved counters.",
    )
    database_url: str | None = Field(
        None,
        repr=False,
        description="A `postgresql://` URL. Without it, SQLite in the data folder.",
    )
    redis_url: str | None = Field(
        None,
        repr=False,
        description="A Redis URL. Without it, counters are in memory and there is one worker.",
    )
    role: Literal["all", "traffic", "background"] = Field(
        "all",
        description="`traffic` only answers requests. `background` only sends deliveries, calls "
        "async runs, starts schedules and applies retention. `all` does both.",
    )
    on_failure: OnFailure = Field(
        "open", description="What a check is answered while the counter store fails."
    )
    store_timeout_ms: int = Field(
        500, ge=1, le=60_000, description="How long one call to the counter store may take."
    )
    hot_auth_cache_ms: int = Field(
        5_000,
        ge=0,
        le=300_000,
        validation_alias=AliasChoices("TIDEGATE_HOT_AUTH_CACHE_MS", "KEYRING_HOT_AUTH_CACHE_MS"),
        description="How long a secret key is reused after it was looked up. "
        "`KEYRING_HOT_AUTH_CACHE_MS` is an alias.",
    )
    metrics_token: str | None = Field(
        None, repr=False, description="The bearer token for `/metrics`, which is off without one."
    )
    log_format: LogFormat = Field("text", description="`text`, or `json` for an object a line.")
    trusted_proxies: Networks = Field(
        (), description="Comma-separated addresses or ranges whose `X-Forwarded-For` is believed."
    )
    clamd_url: str | None = Field(
        None, description="A clamd that scans PDFs, as `tcp://host:port` or `unix:///path`."
    )
    outbound_allow: Networks = Field(
        (), description="Comma-separated non-public ranges that webhooks and workflows may reach."
    )
    webhook_retry_seconds: Delays = Field(
        (5, 300, 1_800, 7_200, 18_000, 36_000, 50_400, 72_000, 86_400),
        description="Comma-separated waits between a delivery's attempts.",
    )
    webhook_timeout_seconds: float = Field(
        15, gt=0, le=300, description="How long one attempt at a delivery may take."
    )
    run_retry_seconds: Delays = Field(
        default_factory=lambda given: given.get("webhook_retry_seconds", ())[:3],
        description="The waits between an async run's attempts. Without it, a delivery's first 3.",
    )
    run_timeout_seconds: float = Field(
        30, gt=0, le=300, description="How long one call to a workflow's target may take."
    )
    run_concurrency: int = Field(
        32, ge=1, le=1_000, description="Async runs of one tenant and env that are called at once."
    )
    tenant_storage_mb: int = Field(
        16_384,
        ge=1,
        le=2**30,
        description="The megabytes of run inputs that one tenant and env may have stored, and "
        "also of events that wait for its webhooks.",
    )
    public_url: str | None = Field(
        None,
        pattern=r"^https?://[^\s?#]+$",
        description="The address that starts each run URL. Without it, the request's own.",
    )
    console: bool = Field(True, description="Whether the node serves `/console`.")
    portal_url: str | None = Field(
        None,
        description="The origin that starts each portal link. Without it, the same as a run URL's.",
    )
    lease_seconds: float = Field(
        10, ge=1, le=3_600, description="How long a dead node's work waits to be taken over."
    )

    @field_validator("role", "on_failure", "log_format", mode="before")
    @classmethod
    def _in_any_case(cls, value: Any) -> Any:
        return value.strip().lower() if isinstance(value, str) else value

    @field_validator("role")
    @classmethod
    def _shares_counters(cls, role: str, given: ValidationInfo) -> str:
        if role == "background" and given.data.get("redis_url", "invalid") is None:
            raise ValueError("background needs TIDEGATE_REDIS_URL, to share the budgets of runs")
        return role

    @field_validator("portal_url")
    @classmethod
    def _is_origin(cls, url: str | None) -> str | None:
        if url and not re.fullmatch(r"https?://[^\s/?#]+/?", url):
            raise ValueError("must be an origin with no path, such as https://account.example.com")
        return url

    @field_validator("database_url")
    @classmethod
    def _is_database_url(cls, url: str | None) -> str | None:
        return url and check_database_url(url)

    @field_validator("redis_url")
    @classmethod
    def _is_redis_url(cls, url: str | None) -> str | None:
        if url and not is_redis_url(url):
            raise ValueError("must be a Redis URL, such as redis://127.0.0.1:6379")
        if url:
            try:
                open_store(url, "open", 1)
            except TidegateError as error:
                raise ValueError(error.message.removeprefix("url: ")) from None
        return url

    @property
    def database(self) -> str:
        return self.database_url or f"sqlite:///{self.data_dir / 'tidegate.db'}"


def load_settings() -> Settings:
    """Returns the settings, or raises an error that names each bad variable, but not its value."""
    try:
        return Settings()
    except ValidationError as error:
        problems = {
            _variable(str(problem["loc"][0])): [problem["msg"].removeprefix("Value error, ")]
            for problem in error.errors()
            if problem["type"] != "default_factory_not_called"
        }
        raise invalid_fields(problems) from None


def _variable(field: str) -> str:
    names = [_PREFIX + field.upper().removeprefix(_PREFIX), "KEYRING_HOT_AUTH_CACHE_MS"]
    return next((name for name in names if os.environ.get(name)), names[0])
