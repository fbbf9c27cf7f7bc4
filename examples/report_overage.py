"""Reports the overage of closed periods to Stripe. Run it every ten minutes, one run at a time."""

import json
import os
import sqlite3
import subprocess
import sys
import uuid
from datetime import UTC, datetime, timedelta

import stripe

now = datetime.now(UTC)
addresses = {"api": os.environ["STRIPE_API_BASE"]} if "STRIPE_API_BASE" in os.environ else {}
client = stripe.StripeClient(os.environ["STRIPE_API_KEY"], base_addresses=addresses)
reports = sqlite3.connect(os.environ.get("OVERAGE_DATABASE", "overage.db"), isolation_level=None)
reports.execute(
    "CREATE TABLE IF NOT EXISTS reports "
    "(id, period, meter, customer, amount, at, is_sent, PRIMARY KEY (period, id))"
)

# A month that ended in the last 30 days started in the last 61.
command = ["tidegate", "statements", "--json", "--from", f"{now - timedelta(days=61):%Y-%m-%d}"]
for row in json.loads(subprocess.check_output(command)):
    end = datetime.fromisoformat(row["period_end"])
    if not row["closed"] or end < now - timedelta(days=30):
        continue
    meter = f"{row['unit'] or 'requests'}_overage"
    period = f"{row['tenant_id']} {meter} {row['period_start']}"
    earlier = reports.execute("SELECT amount FROM reports WHERE period = ?", [period])
    difference = row["overage"] - sum(amount for (amount,) in earlier)
    if difference > 0 and row["external_id"]:
        # It is stored before it is sent, so that after a crash the same event is sent again.
        report = str(uuid.uuid4()), period, meter, row["external_id"], difference, end.timestamp()
        reports.execute("INSERT INTO reports VALUES (?, ?, ?, ?, ?, ?, FALSE)", report)
    elif difference:
        print(f"{period}: correct the invoice by {difference:+,}", file=sys.stderr)

unsent = reports.execute("SELECT * FROM reports WHERE NOT is_sent").fetchall()
failures = 0
for report_id, period, meter, customer, amount, end, _ in unsent:
    event = {
        "event_name": meter,
        "identifier": report_id,
        "timestamp": int(end) - 1,  # This is the period's last second.
        "payload": {"stripe_customer_id": customer, "value": str(amount)},
    }
    try:
        client.v1.billing.meter_events.create(event, {"idempotency_key": report_id})
    except stripe.StripeError as error:
        failures += 1
        print(f"{period}: {error}", file=sys.stderr)
    else:
        sent = "UPDATE reports SET is_sent = TRUE WHERE period = ? AND id = ?"
        reports.execute(sent, [period, report_id])
sys.exit(1 if failures else 0)
