"""Each feature keeps its routes, service and tables together, and calls only lower ones."""
