"""Run directories, journals and format migrations."""
