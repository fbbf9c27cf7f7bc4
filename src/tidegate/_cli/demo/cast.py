"""The demo's policy, and the customers who call under it."""

from typing import NamedTuple

POLICY = {
    "default": {"limits": "60/minute", "ip": []},  # Every caller here has the same address.
    "plans": {
        "trial": {"limits": "100/hour"},
        "starter": {"limits": "120/minute", "workflows": {"async": "6/minute"}},
        "essentials": {"limits": "300/minute"},
        "command": {"limits": "600/minute"},
        "enterprise": {"limits": ["50/second", "1200/minute"], "caps": {"api_keys": 100}},
    },
    "routes": {"POST /exports": {"cost": 5, "limits": "10/minute"}},
}


class Customer(NamedTuple):
    name: str
    plan: str
    calls_per_minute: int
    """For each key, or for each client of a practice."""
    keys: tuple[str, ...] = ("Production",)
    clients: tuple[str, ...] = ()
    first_burst: int = 10

    @property
    def handle(self) -> str:
        return self.name.split()[0].lower()


CUSTOMERS = (
    Customer("Harbor Books", "trial", 45, first_burst=110),
    Customer("Atlas Freight", "starter", 90, first_burst=60),
    Customer("Juniper Health", "essentials", 110, ("Production", "Mobile app")),
    Customer("Meridian Bank", "enterprise", 150, ("Payments", "Reporting")),
    Customer("Ledgerline Accounting", "command", 40, ("Partner",), ("birch-cafe", "oak-dental")),
    Customer("Pinecone Studio", "trial", 1),
)
