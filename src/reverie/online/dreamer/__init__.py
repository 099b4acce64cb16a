"""The world model of DreamerV3 (Hafner et al., 2025)."""
