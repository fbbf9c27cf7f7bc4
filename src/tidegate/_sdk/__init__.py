"""What runs inside the application of a vendor."""
