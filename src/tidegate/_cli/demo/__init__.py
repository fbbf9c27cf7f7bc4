"""`tidegate demo`: a throwaway server, a vendor's API behind the middleware, and its customers."""

from tidegate._cli.demo.command import demo

__all__ = ["demo"]
