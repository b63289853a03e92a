"""Paired tests, the release gate and sweeps over finished runs. This never imports torch."""
