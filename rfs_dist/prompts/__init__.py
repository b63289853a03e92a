"""Turn examples into prompt text, and prompt text into token ids. No model is involved."""
