"""Learning with an environment: the act-and-learn loop, replay, imagination and optimism."""
