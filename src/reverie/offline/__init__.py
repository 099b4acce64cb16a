"""From logs to a policy: an ensemble of world models, and PPO inside it under a curriculum."""
