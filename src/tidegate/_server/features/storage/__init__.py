"""The bytes that each tenant has stored, and their bound."""
