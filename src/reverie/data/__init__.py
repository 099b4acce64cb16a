"""Logs in any format, read into one `Dataset`."""
