"""The inference engine: it maps token ids to log-probabilities and to generated tokens."""
