"""Results as terminal text, HTML reports, charts and exported tables."""
