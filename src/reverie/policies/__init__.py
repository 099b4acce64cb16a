"""A trained policy of any kind, and scoring it in real environments."""
