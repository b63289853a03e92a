"""rfs_dist within other tools: lm-eval, and transformers' Trainer."""
