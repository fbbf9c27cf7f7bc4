"""The vendor's side of publishing: events wait in the vendor's own database for the relay."""
