"""Samples, accuracies, intervals and diagnostics. This package never imports torch."""
