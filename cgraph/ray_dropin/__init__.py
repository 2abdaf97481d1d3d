"""Runs programs that were written for Ray's Compiled Graph: its nodes, settings and plug-ins."""
