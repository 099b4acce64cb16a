"""The run folder: config, named arrays, metrics and progress. It knows no network."""
