"""Finds the shards of a save that placed them in the order in which its mesh listed the ranks.

Format 1 did so, and format 2 unless its manifest has `group_order`. If that mesh did not ascend,
the shards were really in its groups' order, which no file tells: only the same mesh can undo it.
See Note [Group order] in comm/regions.py.
"""

from collections.abc import Callable, Iterable

from torch.distributed.device_mesh import DeviceMesh

from hyper_parallel.comm.regions import group_orders, lines_along


class ListedOrder:
    """The lines of ranks that do not ascend in `meshes`, which are those of the loading model."""

    def __init__(self, meshes: Iterable[DeviceMesh] = ()) -> None:
        self._lines: dict[tuple[int, ...], list[int]] = {}
        """Each as it is listed, with the same ranks in their group's order."""
        for mesh in sorted(meshes, key=DeviceMesh.size, reverse=True):
            for dim, order in enumerate(group_orders(mesh)):
                for line in lines_along(mesh.mesh, dim):
                    if order is not None and line != sorted(line):
                        self._lines.setdefault(tuple(line), [line[index] for index in order])

    def holders(
        self, key: str, writers: list[int], may_ascend: Callable[[list[int]], bool]
    ) -> dict[int, int]:
        """For the rank that the save names for each box of a tensor, the one that wrote that box.

        `writers` are in the order of the boxes. `may_ascend` tells whether an ascending mesh could
        have such a list.
        """
        holders = ascending = writers
        for listed, grouped in self._lines.items():
            if tuple(rank for rank in ascending if rank in listed) == listed:
                holders = _renamed(holders, listed, grouped)
                ascending = _renamed(ascending, listed, sorted(listed))
        if not may_ascend(ascending):
            raise ValueError(
                f"An earlier release saved {key} from the ranks {writers}, on a mesh that did not "
                "ascend, and did not record the order of the shards. Load it on that mesh and save "
                "again. The new save loads anywhere."
            )
        return dict(zip(writers, holders, strict=True))


def _renamed(ranks: list[int], old: Iterable[int], new: Iterable[int]) -> list[int]:
    names = dict(zip(old, new, strict=True))
    return [names.get(rank, rank) for rank in ranks]
