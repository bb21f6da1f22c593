"""Reads the graphs that TensorFlow really executes: optimised, and cut up by device."""

from collections import defaultdict
from contextlib import contextmanager

import tensorflow as tf
from tensorflow.python.eager import context


@contextmanager
def executed():
    """Yield a list that receives the executed graph of each function, when the context ends."""
    graphs = []
    context.enable_run_metadata()
    try:
        # TensorFlow hands over the graphs of earlier functions with the next one that runs.
        tf.function(lambda: tf.constant(0) + 1, autograph=False)()
        context.export_run_metadata()
        yield graphs
        functions = context.export_run_metadata().function_graphs
        graphs += [Executed(each.partition_graphs) for each in functions]
    finally:
        context.disable_run_metadata()


class Executed:
    """The nodes of all devices, with an edge from each send to its receive."""

    def __init__(self, partitions):
        self.nodes = {node.name: node for graph in partitions for node in graph.node}
        sends = {n.attr["tensor_name"].s: n.name for n in self.nodes.values() if n.op == "_Send"}
        self.inputs, self.users = {}, defaultdict(list)
        for node in self.nodes.values():
            self.inputs[node.name] = [name.lstrip("^").split(":")[0] for name in node.input]
            if node.op == "_Recv":
                self.inputs[node.name].append(sends[node.attr["tensor_name"].s])
            for name in node.input:
                self.users[name.split(":")[0]].append(node.name)

    def device(self, name):
        return int(self.nodes[name].device[-1])

    def of_type(self, *kinds):
        return [name for name, node in self.nodes.items() if node.op in kinds]

    def before(self, name):
        """Return the nodes that must have finished before this one can start."""
        found, waiting = set(), [name]
        while waiting:
            fresh = set(self.inputs[waiting.pop()]) - found
            found |= fresh
            waiting += fresh
        return found

    def is_weight(self, name):
        """Tell whether a node passes on the value of a variable, perhaps cast."""
        node = self.nodes[name]
        if node.op == "ReadVariableOp":
            return True
        if node.op == "_Recv":
            return self.is_weight(self.inputs[name][-1])
        if node.op in ("_Send", "Identity", "Cast") and not node.input[0].startswith("^"):
            return self.is_weight(self.inputs[name][0])
        return False

    def most_layers_at_once(self, device, layer_of):
        """Return the transfers of weights to a device, and the most layers whose stays may overlap.

        A weight stays from its send until its last user has finished. Two stays may overlap unless
        the graph's edges put one after the other, so this holds for any schedule of the threads.
        """
        stays = [
            (layer_of(self.users[name][0]), self.before(name), set(self.users[name]))
            for name in self.of_type("_Recv")
            if self.device(name) == device and self.users[name] and self.is_weight(name)
        ]
        stays = [stay for stay in stays if stay[0]]  # A loss scale belongs to no layer.
        beside = [
            {other for other, start, end in stays if not (end <= before or users <= start)}
            for _, before, users in stays
        ]
        return [layer for layer, _, _ in stays], max(map(len, beside))
