"""Helpers for working on cgraph. They are not installed with it."""
