"""A learned world model of any kind, as something to predict with and to play in."""
