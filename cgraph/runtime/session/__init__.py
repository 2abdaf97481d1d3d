"""Connections to actors, and their life cycle. Nothing here knows graphs or calls."""
