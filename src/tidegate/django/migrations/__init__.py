"""Django's migrations for the outbox."""
