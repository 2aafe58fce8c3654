"""The steps of a load: finding the save, and reading this rank's part of each section."""
