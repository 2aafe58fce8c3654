"""Pure arithmetic: which elements a rank owns, and where they sit in a bucket."""
