"""The vendor's customers, and the clients that their partner keys act for."""
