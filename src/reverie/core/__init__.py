"""Spaces and their codecs, layers, distributions, returns and optimisers. Pure, with no I/O."""
