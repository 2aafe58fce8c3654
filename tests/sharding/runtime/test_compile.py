"""torch.compile around sharded blocks: the same numbers, whole graphs, and no recompiling."""

import pytest
import torch
from torch._dynamo.backends.debugging import aot_eager
from torch._dynamo.utils import counters

import hyper_parallel as hp
from tests.integrations.hub_models import build, loss_of
from tests.ranks import on_ranks
from tests.support.oracle import Net, Twins, squares


class Counting:
    """A backend that notes how many linear layers each graph holds."""

    def __init__(self):
        self.linears = []

    def __call__(self, graph, example_inputs):
        self.linears.append(sum("linear" in str(node.target) for node in graph.graph.nodes))
        return aot_eager(graph, example_inputs)


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = torch.nn.Linear(7, 11), torch.nn.Linear(11, 7)

    def forward(self, x):
        return self.down(self.up(x).tanh())


def in_place(blocks, **options):
    for block in blocks:
        block.compile(**options)


def wrapped(blocks, **options):
    for index, block in enumerate(blocks):
        blocks[index] = torch.compile(block, **options)


def check_graphs(twins, backend, loss, linears):
    twins.train(loss, steps=1)
    assert backend.linears == linears
    twins.train(loss, steps=3)
    assert backend.linears == linears


@pytest.mark.parametrize("compile_blocks", [in_place, wrapped])
@pytest.mark.parametrize("first", ["compile", "shard"])
@on_ranks(2)
def test_all_blocks_share_one_whole_graph(compile_blocks, first):
    twins, backend = Twins(lambda: Net(Block)), Counting()
    if first == "shard":
        hp.auto_shard(twins.model)
    compile_blocks(twins.model.blocks, backend=backend, fullgraph=True)
    if first == "compile":
        hp.auto_shard(twins.model)
    check_graphs(twins, backend, squares, [2])
    assert not counters["graph_break"]


@pytest.mark.parametrize("compile_blocks", [in_place, wrapped])
@on_ranks(2)
def test_llamas_layers(compile_blocks):
    twins, backend = Twins(lambda: build("llama"), tolerance=5e-5), Counting()
    twins.both(lambda net: setattr(net.config, "use_cache", False))
    hp.auto_shard(twins.model)
    compile_blocks(twins.model.model.layers, backend=backend, fullgraph=True)
    check_graphs(twins, backend, loss_of("llama"), [7])
    assert not counters["graph_break"]


@pytest.mark.parametrize("first", ["compile", "shard"])
@on_ranks(2)
def test_the_whole_model(first):
    twins, backend = Twins(lambda: Net(Block)), Counting()
    model = twins.model
    if first == "shard":
        compiled = torch.compile(hp.auto_shard(model), backend=backend)
    else:
        compiled = hp.auto_shard(torch.compile(model, backend=backend))

    def loss(net, step, rank):
        return squares(compiled if net is model else net, step, rank)

    # A unit's entry breaks the graph inside the root's loop, so the root's own layers run eagerly.
    check_graphs(twins, backend, loss, [2])
