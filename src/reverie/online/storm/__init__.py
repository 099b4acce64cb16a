"""STORM (Zhang et al., 2023): history-free latents, a causal transformer, and its own actor-critic."""
