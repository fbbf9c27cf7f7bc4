import re
from datetime import datetime
from typing import Annotated, Literal, get_args
from urllib.parse import urlsplit

from pydantic import AfterValidator, BaseModel, Field

from tidegate._core.api_keys import Env
from tidegate._server.outbound.guard import MAX_URL_LENGTH
from tidegate._server.web.fields import NewBody, Permissions, says

Section = Literal["usage", "keys", "webhooks", "runs"]
SECTIONS: tuple[Section, ...] = get_args(Section)

# A browser drops or respells these, and would then read another URL than the one that was checked.
_is_plain = re.compile(r"[^\s\x00-\x1f\x7f\\]+").fullmatch


def _web_address(text: str) -> str:
    url = urlsplit(text := text.strip())
    if not (_is_plain(text) and url.scheme in ("http", "https") and url.hostname and url.port != 0):
        raise ValueError
    return text


_ReturnUrl = Annotated[
    str,
    Field(max_length=MAX_URL_LENGTH, examples=["https://example.com/account"]),
    AfterValidator(_web_address),
    says(f"must be an http or https URL of at most {MAX_URL_LENGTH:,} characters"),
]
_Sections = Annotated[
    list[Section],
    Field(min_length=1, fail_fast=True),
    AfterValidator(lambda given: [each for each in SECTIONS if each in given]),
    says(f"must be a list of one or more of {', '.join(SECTIONS)}"),
]


class NewPortalLink(NewBody):
    env: Env = "live"
    can: _Sections = Field(["usage"], description="The pages that its session may use.")
    permissions: Permissions | None = Field(
        None, description="The most that a key made there may have. Null is unrestricted."
    )
    return_url: _ReturnUrl | None = Field(None, description="Where its link back leads.")


class PortalLink(BaseModel):
    url: str = Field(repr=False, description="It works once. Give it only to the tenant.")
    expires_at: datetime = Field(description="When it stops working, unless it was opened.")
