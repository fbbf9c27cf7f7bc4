"""Makes the middleware's whole decision about a request, for a client in any language."""
