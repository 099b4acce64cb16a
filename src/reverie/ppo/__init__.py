"""Recurrent PPO on any simulator, learned or real."""
