"""One module for each family of files. A reader gives a `Log`."""
