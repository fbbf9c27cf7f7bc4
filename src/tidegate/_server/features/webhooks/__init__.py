"""Registrations, and the deliveries that events become."""
