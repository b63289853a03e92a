"""Turn --model, or a live model, into the engine's `LoadedModel` on a device."""
