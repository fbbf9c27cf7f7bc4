"""Lists the services that pages call."""

from dataclasses import dataclass

from tidegate._counters.clock import Clock
from tidegate._counters.store import Store
from tidegate._server.console.ranking import TenantRanking
from tidegate._server.console.sessions import Sessions
from tidegate._server.db.database import Database
from tidegate._server.features.audit.service import Audit
from tidegate._server.features.feed.followers import OldFollowers
from tidegate._server.features.keys.resets import Resets
from tidegate._server.features.keys.service import Keys
from tidegate._server.features.policies.service import Policies
from tidegate._server.features.quotas.components import QuotaComponents
from tidegate._server.features.tenants.clients import Clients
from tidegate._server.features.tenants.service import Tenants
from tidegate._server.features.usage.service import Usage
from tidegate._server.features.webhooks.backlog import Backlog
from tidegate._server.features.webhooks.service import Webhooks
from tidegate._server.features.workflows.history import Runs
from tidegate._server.features.workflows.service import Workflows
from tidegate._server.features.workflows.starter import RunStarter
from tidegate._server.features.workspaces.projects import Projects
from tidegate._server.features.workspaces.secret_keys import SecretKeys
from tidegate._server.settings import Settings


@dataclass(frozen=True, kw_only=True)
class Services:
    """Holds the services that the pages of the console and the portal call."""

    settings: Settings
    clock: Clock
    database: Database
    store: Store
    sessions: Sessions
    ranking: TenantRanking
    audit: Audit
    secret_keys: SecretKeys
    projects: Projects
    policies: Policies
    old_followers: OldFollowers
    tenants: Tenants
    clients: Clients
    keys: Keys
    resets: Resets
    usage: Usage
    quotas: QuotaComponents
    webhooks: Webhooks
    backlog: Backlog
    workflows: Workflows
    runs: Runs
    starter: RunStarter
