"""Defines the request and response bodies for workflows and runs."""

from datetime import datetime
from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, Field

from tidegate._core.api_keys import Env
from tidegate._server.features.webhooks.shapes import Attempt, EventTypes, Url
from tidegate._server.features.workflows.schedules import checked_schedule, checked_zone
from tidegate._server.web.fields import Body, Name, NewBody, Uuid, unchanged
from tidegate._server.web.lists import ListMeta

Mode = Literal["sync", "async"]
OnLimit = Literal["reject", "defer"]
Source = Literal["webhook", "manual", "schedule", "event"]
Status = Literal["queued", "running", "succeeded", "failed"]
Schedule = Annotated[str, AfterValidator(checked_schedule), Field(examples=["30 9 * * MON-FRI"])]
Zone = Annotated[str, AfterValidator(checked_zone)]


class NewWorkflow(NewBody):
    tenant_id: Uuid
    name: Name
    url: Url
    mode: Mode = Field(description="Whether its run URL waits for the target's reply.")
    env: Env = "live"
    schedule: Schedule | None = None
    timezone: Zone = "UTC"
    event_types: EventTypes | None = Field(None, description="The tenant's events that start it.")
    on_limit: OnLimit = Field("reject", description="For an async run that is over the budget.")


class WorkflowEdit(Body):
    """Changes to a workflow. A field that is left out stays as it is, and null clears one."""

    name: Name = unchanged()
    url: Url = unchanged()
    mode: Mode = unchanged()
    schedule: Schedule | None = None
    timezone: Zone = unchanged()
    event_types: EventTypes | None = None
    on_limit: OnLimit = unchanged()
    active: bool = unchanged()


class Workflow(BaseModel):
    id: str
    project_id: str
    tenant_id: str
    env: Env
    name: str
    url: str
    mode: Mode
    schedule: str | None
    timezone: str
    next_run_at: datetime | None
    event_types: list[str] | None
    on_limit: OnLimit
    active: bool = Field(description="If not, it starts no runs. Those that are queued go on.")
    run_url: str = Field(repr=False, description="It has its `?token=` only when that is new.")
    previous_expires_at: datetime | None = Field(description="When the old secret stops signing.")
    created_at: datetime


class WorkflowWithSecret(Workflow):
    secret: str = Field(repr=False, description="Shown only now.")


class Started(BaseModel):
    run_id: str


class Run(BaseModel):
    id: str
    workflow_id: str
    workflow_name: str
    project_id: str
    tenant_id: str
    tenant_name: str
    env: Env
    source: Source
    event_type: str | None
    status: Status
    reason: str | None = Field(description="Why it failed.")
    retries: int = Field(description="How often it was retried after it had failed.")
    deferred: bool = Field(description="Whether it is waiting for the budget.")
    metered: bool = Field(description="False if it was decided while the counter store failed.")
    created_at: datetime
    started_at: datetime | None
    finished_at: datetime | None
    next_attempt_at: datetime | None = Field(description="Set while it waits to retry.")
    content_type: str | None
    input: str = Field(description="In a list, only its start.")
    input_encoding: Literal["utf-8", "base64"]
    input_bytes: int
    input_truncated: bool
    input_dropped: bool = Field(description="Whether it was refused and its input was not kept.")
    output: str | None = Field(description="The start of the last reply's body.")
    output_truncated: bool
    attempts: list[Attempt]


class RunsMeta(ListMeta):
    unrecordedRefusals: int = Field(
        description="Refused async runs of the tenant, project or workspace that have no row."
    )


class RunsPage(BaseModel):
    data: list[Run]
    meta: RunsMeta


class RefusalCount(BaseModel):
    """One tenant's refused runs in one minute."""

    at: datetime
    tenant_id: str
    env: Env
    recorded: int = Field(description="Async runs that are listed as failed.")
    unrecorded: int = Field(description="Async runs that are only counted here.")
    sync: int = Field(description="Sync runs, which are only counted here.")
    cut: int = Field(description="Runs that run.failed events did not start, so that chains end.")
