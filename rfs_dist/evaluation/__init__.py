"""The evaluator: it batches prompts, dispatches them to a backend and builds the result."""
