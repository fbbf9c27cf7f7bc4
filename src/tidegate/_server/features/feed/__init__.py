"""The policy feed, which keeps verifiers in servers and SDKs up to date."""
