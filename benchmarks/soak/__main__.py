"""Soak two nodes under faults, and check the eight promises. The exit status is 1 if one broke."""

import argparse
import logging
import math
import signal
import sys
from collections import defaultdict

import uvloop

from benchmarks.harness.command import positive_integer
from benchmarks.harness.machine import describe_machine, program_versions
from benchmarks.soak.billing import use_bounds
from benchmarks.soak.checker import PROMISES, broken_promises
from benchmarks.soak.counting import forgotten_by
from benchmarks.soak.deployment import deployed
from benchmarks.soak.faults import FAULTS, PLANTS
from benchmarks.soak.history import CHECKS
from benchmarks.soak.run import schedule, soak

LONGEST_FAULT_SECONDS, LONG_FREEZE_SECONDS, CALM_SECONDS = 6, 25, 3


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.soak", description=__doc__)
    parser.add_argument("--seed", type=int, default=1, help="default: 1")
    parser.add_argument(
        "--rounds", type=positive_integer, default=1, help="of about 3 minutes each (default: 1)"
    )
    parser.add_argument(
        "--plant", action="append", default=[], choices=PLANTS, help="break a promise on purpose"
    )
    options = parser.parse_args()
    # Servers run in process groups of their own, so only unwinding stops them.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    faults = schedule(options.seed, options.rounds, LONGEST_FAULT_SECONDS, LONG_FREEZE_SECONDS)
    logging.getLogger("tidegate").setLevel(logging.ERROR)  # The bystander would warn of each fault.
    with deployed() as deployment:
        versions = [*program_versions("redis-server"), deployment.sql("SHOW server_version")]
        print(f"Machine: {describe_machine()}\nVersions: {', PostgreSQL '.join(versions)}")
        history = uvloop.run(soak(deployment, options.seed, faults, CALM_SECONDS, options.plant))
    print(f"Seed {options.seed}, {history.calls[-1].sent - history.calls[0].sent:.0f} s of traffic")
    print_calls(history)
    print_faults(history)
    print_losses(history)
    print_memory(history)
    broken = broken_promises(history)
    print()
    for promise in PROMISES:
        breaches = broken.get(promise, [])
        print(f"{promise}: {f'BROKEN {len(breaches)} times' if breaches else 'held'}")
        for breach in breaches[:5]:
            print(f"  {breach}")
    sys.exit(bool(broken))


def print_calls(history):
    print(f"\n{'Call':20}{'sent':>10}{'2xx':>10}{'refused':>10}{'no answer':>10}")
    for kind in sorted({call.kind for call in history.calls}):
        sent, good = len(history.of(kind)), len(history.acknowledged(kind))
        lost = sum(call.status is None for call in history.of(kind))
        print(f"{kind:20}{sent:10,}{good:10,}{sent - good - lost:10,}{lost:10,}")
    verdicts = history.acknowledged(*CHECKS)
    metered = [call.reply["allowed"] for call in verdicts if call.is_metered]
    print(f"Verdicts: {sum(metered):,} allowed, {metered.count(False):,} denied", end=", ")
    print(f"{len(verdicts) - len(metered):,} unmetered")
    passed = sum(probe.allowed for probe in history.probes)
    print(f"The bystander's checks: {len(history.probes):,}, of which {passed:,} passed")
    for name, arrivals in ("Deliveries", history.deliveries), ("Run calls", history.called_runs):
        print(f"{name}: {len(set(arrivals)):,}, and {len(arrivals) - len(set(arrivals))} repeats")


def print_faults(history):
    print(f"\n{'Fault':32}{'times':>6}{'s in all':>10}{'s to recover':>14}{'slowest call, s':>17}")
    for name in FAULTS:
        faults = [fault for fault in history.faults if fault.name == name]
        lasted = sum(fault.ended - fault.began for fault in faults)
        recovery = max(fault.recovered - fault.ended for fault in faults)
        calls = [
            c for fault in faults for c in history.during(fault, *FAULTS[name].unaffected or CHECKS)
        ]
        slowest = max(call.done - call.sent for call in calls)
        print(f"{name:32}{len(faults):6}{lasted:10.1f}{recovery:14.1f}{slowest:17.2f}")


def print_losses(history):
    print(f"\n{'Failover':32}{'checks forgotten':>18}{'ms that they span':>19}")
    for loss in history.losses:
        if loss.safe_until > -math.inf:
            name = next(each.name for each in history.faults if each.recovered > loss.ended)
            times = [call.reply["now_ms"] for call in forgotten_by(loss, history)]
            print(f"{name:32}{len(times):18}{times[0] - times[-1] if times else 0:19}")
    for plan, account in history.accounts.items():
        least, most = use_bounds(history, plan)
        used, overage = account.statement["used"], account.statement["overage"]
        print(f"The {plan} statement: {used:,} used, of {least:,} to {most:,}; {overage:,} overage")


def print_memory(history):
    lives = defaultdict(list)
    for sample in history.samples:
        lives[sample.node, sample.born].append(sample)
    print("\nResident MB of each process, at even steps from its first sample to its last")
    for (node, _), samples in sorted(lives.items()):
        steps = [samples[(len(samples) - 1) * step // 6] for step in range(7)]
        sizes = "".join(f"{sample.resident_bytes / 2**20:7.1f}" for sample in steps)
        print(f"node {node}, {samples[-1].at - samples[0].at:4.0f} s{sizes}")


main()
