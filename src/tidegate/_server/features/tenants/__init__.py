"""The vendor's customers, and the clients that a practice acts for."""
