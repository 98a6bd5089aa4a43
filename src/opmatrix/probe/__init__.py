"""Probe a whole project: find its targets, share work between them, and report what they have in common once."""
