"""The order of gathers and reductions in a forward and a backward."""
