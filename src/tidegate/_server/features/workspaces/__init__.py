"""Workspaces, their projects and their secret keys."""
