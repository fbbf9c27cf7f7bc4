"""The check route, built on other limiters."""
