"""Runs against libraries that only `scripts/test-integrations` installs."""
