"""What every route shares: errors, bodies, field types and authentication."""
