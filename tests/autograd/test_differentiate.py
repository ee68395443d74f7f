from astjit.autograd.differentiate import restricted
from astjit.ir.graph import Block, Graph, Return, TensorType, Value


def test_gradients_of_missing_seeds_are_defined_in_the_order_of_the_results():
    seeds = [Value(TensorType("float32", (size,))) for size in range(1, 40)]
    backward = Graph(seeds, Block([], Return(0, tuple(seeds))))
    graph, _ = restricted(backward, len(seeds), [0], list(range(len(seeds))), [], may_write=False)
    assert [node.result for node in graph.nodes()] == seeds[1:]
