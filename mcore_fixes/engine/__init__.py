"""Hooks, states, hits, settings and the rank check. It knows no fix by name."""
