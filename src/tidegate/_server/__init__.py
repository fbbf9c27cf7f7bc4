"""The HTTP service. Importing its modules needs the `server` extra."""
