"""The bystander: a process whose default SDK gate checks a spent limit until its input ends.

Release 0.1 runs this module too, so it uses only Tidegate's public API.
"""

import json
import logging
import sys
import threading
import time
import uuid

from tidegate import Gate

LIMIT = "1/day"
PAUSE_SECONDS = 0.004
CHECKS_PER_NEW_KEY = 20
TRIES_TO_SPEND = 200


def main():
    url, workspace, with_new_keys = json.loads(sys.stdin.readline())
    logging.disable()
    gate = Gate(url, secret_key=workspace["secret_key"], project_id=workspace["project_id"])
    key = str(uuid.uuid4())
    for _ in range(TRIES_TO_SPEND):  # A store that is full already never lets it.
        if not gate.check(LIMIT, key=key):
            break
        time.sleep(PAUSE_SECONDS)
    print("spent", flush=True)
    told_to_stop = threading.Thread(target=sys.stdin.read)
    told_to_stop.start()
    passed, seconds = 0, []
    while told_to_stop.is_alive():
        if with_new_keys and not len(seconds) % CHECKS_PER_NEW_KEY:
            gate.check(LIMIT, key=(key := str(uuid.uuid4())))
        started = time.perf_counter()
        passed += gate.check(LIMIT, key=key).allowed
        seconds.append(time.perf_counter() - started)
        time.sleep(PAUSE_SECONDS)
    print(json.dumps([passed, sorted(seconds)]))


if __name__ == "__main__":
    main()
