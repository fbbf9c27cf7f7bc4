"""Alembic's entry point. `migrate` supplies a connection that is inside a transaction."""

from alembic import context

context.configure(connection=context.config.attributes["connection"], transactional_ddl=True)
context.run_migrations()
