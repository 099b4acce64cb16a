"""Options, spaces and their codecs, numerical parts, and ways to compile an update. It touches no files."""
