"""Turns a request into a run, and stored arrays back into a policy."""
