"""The guards as routes, for applications in other languages."""
