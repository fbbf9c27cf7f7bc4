"""A Tidegate server as a gate's store, with its policy feed and its usage reports."""
