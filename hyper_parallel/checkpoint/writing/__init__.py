"""The steps of a save: what a rank holds, which rank writes what, and the writing."""
