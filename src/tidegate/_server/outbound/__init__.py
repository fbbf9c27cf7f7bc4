"""Calling customers' URLs: the address guard, signed requests, leases and wake-ups."""
