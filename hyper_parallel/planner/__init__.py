"""Will it fit? Memory and traffic for each mesh and offload choice, from shapes alone."""

from hyper_parallel.planner.search import plan

__all__ = ["plan"]
