"""Turns values into frames and back."""
