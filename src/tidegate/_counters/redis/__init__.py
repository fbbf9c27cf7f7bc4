"""The Redis store. Importing its modules needs the `redis` extra."""
