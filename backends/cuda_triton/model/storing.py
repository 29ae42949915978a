"""A pass that has Inductor store each input of our operations once.

Left alone, it computes an input that is not yet in memory afresh for every call that takes it: the
mask would cost a launch a layer, and a norm's output three passes for three products.
"""

from pathlib import Path

from torch._inductor.custom_graph_pass import CustomGraphPass
from torch.fx import Graph, Node

from .operations import is_ours


class StoreInputs(CustomGraphPass):
    def __call__(self, graph: Graph) -> None:
        for node in graph.nodes:
            # One that mutates is by now the first argument of a wrapper, with its caches in a list.
            if any(map(is_ours, (node.target, *node.args[:1]))):
                for each in (*node.args, *node.kwargs.values()):
                    if isinstance(each, Node) and each.op != "placeholder":
                        each.meta["inductor_realize_to_strides"] = True

    def uuid(self) -> bytes:
        """For Inductor's caches."""
        return Path(__file__).read_bytes()
