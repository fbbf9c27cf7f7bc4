"""Defines `tidegate tenant portal-link`."""

from typing import Annotated

import typer

from tidegate._cli.client import Client
from tidegate._cli.options import Env, Project, Tenant, present, type_list
from tidegate._cli.output import AsJson, show_record
from tidegate._core.errors import TidegateError
from tidegate._core.subjects import is_uuid


def portal_link(
    tenant: Tenant,
    can: Annotated[
        str,
        typer.Option(metavar="PAGES", help="The pages to offer, from usage,keys,webhooks,runs."),
    ] = "usage",
    env: Env = "live",
    permissions: Annotated[
        str | None,
        typer.Option(help="The most that a key made in the portal may do. Default: anything."),
    ] = None,
    return_url: Annotated[
        str | None, typer.Option(help="Where the portal's link back to your site leads.")
    ] = None,
    project: Project = None,
    as_json: AsJson = False,
) -> None:
    """Make a link that signs a tenant in to its portal.

    The link works once, within 10 minutes.
    """
    client = Client()
    try:
        tenant_id = client.tenant(tenant, project)
    except TidegateError as error:
        if error.code != "FORBIDDEN" or not is_uuid(tenant):  # A portal key can look nothing up.
            raise
        tenant_id = tenant
    body = present(
        can=type_list(can), env=env, permissions=type_list(permissions), return_url=return_url
    )
    show_record(client.call("POST", f"/tenants/{tenant_id}/portal-links", body), as_json)
