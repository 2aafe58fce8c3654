"""A thousand ranks' worth of checkpoint files, sealed, and loaded for each rank in turn."""

from pathlib import Path

import torch

from benchmarks.cases import Case, Result
from benchmarks.timing import Timed, interleave
from hyper_parallel.checkpoint.format import version_2
from hyper_parallel.checkpoint.format.grid import Grid
from hyper_parallel.checkpoint.format.names import FILE_OF_SECTION, INDEX, MANIFEST
from hyper_parallel.checkpoint.format.opening import open_save
from hyper_parallel.checkpoint.format.pieces import Reads
from hyper_parallel.checkpoint.storage.local import LocalPath
from hyper_parallel.comm.regions import Region

WORLDS = (102, 1024)
TENSORS, SHARD = 64, (2, 128)
"""Shards so small that the time is the format's, and not the bytes'."""
_ID = "0" * 16


class Files:
    def __init__(self, folder: Path, ranks: int) -> None:
        self.folder, self.ranks = LocalPath(folder), ranks
        self.folder.make_folder()
        self._keys = [f"model.{number}" for number in range(TENSORS)]
        self._written = list(map(self._write, range(ranks)))
        self.seal()

    def _write(self, rank: int) -> int:
        start, data = (rank * SHARD[0], 0), torch.full(SHARD, float(rank))
        held = [version_2.HeldPiece(key, start, data) for key in self._keys]
        part = version_2.RankPart(pieces={"model": held})
        return version_2.write_rank(self.folder, _ID, rank, part)

    def unseal(self) -> None:
        for name in MANIFEST, INDEX:
            (self.folder / name).remove()

    def seal(self) -> None:
        about = {"dtype": "float32", "shape": [self.ranks * SHARD[0], SHARD[1]]}
        grids = dict.fromkeys(self._keys, Grid(((0, self.ranks),), (0,), (1,)))
        index = version_2.Index({section: {} for section in FILE_OF_SECTION}, grids)
        index.record["model"] = {key: {"sharded": {"key": key, **about}} for key in self._keys}
        version_2.seal(self.folder, _ID, _ID, index, self._written)

    def load(self, rank: int) -> None:
        save, reads, box = open_save(self.folder), Reads(), Region((rank * SHARD[0], 0), SHARD)
        shards = [reads.new(save.outline(v), box) for v in save.record(rank)["model"].values()]
        reads.run()
        if not (torch.stack(shards) == rank).all():
            raise RuntimeError(f"Rank {rank} loaded another rank's values.")

    def load_all(self) -> None:
        for rank in range(self.ranks):
            self.load(rank)


def measure_many_ranks(case: Case, folder: Path) -> Result:
    arms = {}
    for ranks in WORLDS:
        files = Files(folder / str(ranks), ranks)
        arms[f"seal, {ranks} ranks"] = Timed(files.seal, files.unseal)
        arms[f"all loads, {ranks} ranks"] = Timed(files.load_all)
    result = Result(f"{TENSORS} tensors", interleave(arms, case.rounds, "cpu", 1), compared=False)
    few_seal, few_load, seal, load = result.median_ms.values()
    result.figures = {
        "seal: time at 10x the ranks": seal / few_seal,
        "all loads: time at 10x the ranks": load / few_load,
    }
    return result
