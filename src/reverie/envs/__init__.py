"""Real environments, each adapted once to Gymnasium and then to one batched stream of steps."""
