"""Reads `refund_on`: the statuses of the responses that cost a caller nothing."""

import re

from tidegate._core.policy.fields import Problems, inside

RefundOn = tuple[int | str, ...]
"""Each item is a status, such as 404, or a class of them, such as `5xx`."""

_LONGEST_LIST = 100
_is_status_or_class = re.compile("[2-5](?:[0-9]{2}|xx)").fullmatch


def read_refund_on(value: object, place: str, problems: Problems) -> RefundOn | None:
    """Reads one item or a list of them. It returns None if the field was left out."""
    if value is None:
        return None
    items = list(value) if isinstance(value, list | tuple | set | frozenset) else [value]
    if len(items) > _LONGEST_LIST:
        problems.add(place, f"must hold at most {_LONGEST_LIST} statuses")
        return ()
    found: list[int | str] = []
    for index, item in enumerate(items):
        is_small_integer = isinstance(item, int) and 0 <= item < 1_000
        text = (
            f"{item:d}"
            if is_small_integer
            else item.strip().lower()
            if isinstance(item, str)
            else ""
        )
        if _is_status_or_class(text):
            found.append(int(text) if text.isdecimal() else text)
        else:
            at = place if items == [value] else inside(place, index)
            problems.add(at, "must be a status from 200 to 599, or a class such as '5xx'")
    return tuple(dict.fromkeys(found))


def statuses_in(refund_on: RefundOn) -> frozenset[int]:
    hundreds = {int(item[0]) for item in refund_on if isinstance(item, str)}
    return frozenset(n for n in range(200, 600) if n in refund_on or n // 100 in hundreds)
