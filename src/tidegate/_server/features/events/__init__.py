"""The ledger of events: the vendor's and Tidegate's own, in commit order."""
