"""Random graphs with dynamic axes, and a check of the dimension analysis against what really happens."""

import random
from collections import defaultdict
from contextlib import suppress

import numpy as np
import onnx_ir as ir
from onnx import TensorProto, helper, numpy_helper

from opassay.data.errors import UsageError
from opassay.data.model_file import Model
from opassay.oracle.graph.control import Typed
from opassay.oracle.graph.emulation import Rounding
from opassay.oracle.graph.interpreter import Interpreter
from opassay_fusions.analysis.dimensions import DimAnalysis

# Few and small, so that unrelated sizes often agree or are 1. Then a graph runs that proves nothing about them.
SIZES, NAMES = (1, 2, 2, 3), ("a", "b", "c", None, None, 2)


class Growing:
    """Each step is tried on one set of sizes, and kept if it runs."""

    def __init__(self, seed):
        self.random, self.nodes, self.constants = random.Random(seed), [], []
        self.declared = {f"x{i}": self.random.choices(NAMES, k=self.random.randint(1, 3)) for i in range(3)}
        self.arrays = self.feeds()

    def feeds(self):
        sizes = {name: self.random.choice(SIZES) for name in "abc"} | {2: 2}
        shapes = {x: [sizes.get(n) or self.random.choice(SIZES) for n in dims] for x, dims in self.declared.items()}
        return {name: np.ones(shape, np.float32) for name, shape in shapes.items()}

    def op(self, op_type, *inputs, **attributes):
        names = [x if isinstance(x, str) else self.constant(x) for x in inputs]
        self.nodes.append(helper.make_node(op_type, names, [f"v{len(self.nodes)}"], **attributes))
        return self.nodes[-1].output[0]

    def constant(self, value):
        self.constants.append(numpy_helper.from_array(np.array(value, np.int64), f"c{len(self.constants)}"))
        return self.constants[-1].name

    def size(self):
        """A list of one size, read from a tensor and perhaps changed."""
        name, pick = self.random.choice(list(self.arrays)), self.random.choice
        read = self.op("Gather", self.op("Shape", name), [self.random.randrange(self.arrays[name].ndim)])
        return pick(
            [lambda: read] * 3 + [lambda: self.op(pick(["Add", "Mul", "Div", "Sub"]), read, pick([[2], read]))]
        )()

    def sizes(self, *more):
        parts = [self.size() for _ in range(self.random.randint(1, 2))] + list(more)
        self.random.shuffle(parts)
        return self.op("Concat", *parts, axis=0)

    def step(self):
        pick = self.random.choice
        x, y = pick(list(self.arrays)), pick(list(self.arrays))
        a, b, rank = self.arrays[x], self.arrays[y], self.arrays[x].ndim
        axis = self.random.randrange(rank)
        steps = [
            lambda: self.op(pick(["Add", "Mul", "Max"]), x, y),
            lambda: self.op("MatMul", x, y) if a.ndim + b.ndim > 2 else x,
            lambda: self.op("Concat", x, y, axis=axis),
            lambda: self.op("Transpose", x, perm=self.random.sample(range(rank), rank)),
            lambda: self.op("Reshape", x, self.sizes(*pick([[], [[-1]], [[0]]]))),
            lambda: self.op("Expand", x, self.sizes()),
            lambda: self.op("ConstantOfShape", self.sizes()),
            lambda: self.op("Slice", x, pick([[0], [1], [-1]]), pick([self.size(), [2], [2**62]]), [axis]),
            lambda: self.op("Unsqueeze", x, [axis]),
            lambda: self.op("Flatten", x, axis=axis),
            lambda: self.op("ReduceSum", x, [axis]),
            lambda: self.op("Tile", x, [pick([1, 2]) for _ in range(rank)]),
            lambda: self.op("Cast", self.op("Range", pick([0, 1]), self.op("Squeeze", self.size()), 1), to=1),
        ]
        count = len(self.nodes)
        name = pick(steps)()
        with suppress(UsageError):
            (result,) = run(self.model(self.nodes[count:], [name], {}), self.arrays, [name]).values()
            if 0 < result.numel() < 500 and result.ndim < 5:
                self.arrays[name] = result.numpy()
                return
        del self.nodes[count:]

    def model(self, nodes, outputs, declared):
        inputs = [helper.make_tensor_value_info(name, TensorProto.FLOAT, dims) for name, dims in declared.items()]
        results = list(map(helper.make_empty_tensor_value_info, outputs))
        graph = helper.make_graph(nodes, "random", inputs, results, self.constants)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)])


def run(model, feeds, names):
    seen = Interpreter(Model(None, model), Rounding()).run(feeds)
    return {name: y.value for name, y in zip(names, seen, strict=True) if isinstance(y, Typed)}


def classes(model, feeds):
    """The real sizes of each group of dimensions that the analysis calls equal."""
    graph = ir.from_proto(model)
    values = {y.name: y for y in (*graph.graph.inputs, *(y for node in graph.graph for y in node.outputs))}
    exposed = type(model).FromString(model.SerializeToString())
    exposed.graph.ClearField("output")
    exposed.graph.output.extend(map(helper.make_empty_tensor_value_info, values))
    real, dims, found = run(exposed, feeds, values), DimAnalysis(graph), defaultdict(list)
    with dims.held():
        for name, tensor in real.items():
            if (shape := dims.shape(values[name])) is not None:
                for size, length in zip(shape, tensor.shape, strict=True):
                    found[size].append(length)
    return found


def mistakes(found):
    return {size: real for size, real in found.items() if set(real) != {size if isinstance(size, int) else real[0]}}


def outcome(seed, steps=14, runs=6):
    """Of one random graph: how many dynamic dimensions were called equal to an earlier one, and how many wrongly."""
    growing = Growing(seed)
    first = dict(growing.arrays)
    for _ in range(steps):
        growing.step()
    model = growing.model(growing.nodes, list(growing.arrays)[len(first) :], growing.declared)
    claims = wrong = 0
    for feeds in [first, *(growing.feeds() for _ in range(runs - 1))]:
        with suppress(UsageError):  # These sizes do not suit the graph.
            found = classes(model, feeds)
            if not any(0 in real for real in found.values()):
                claims += sum(len(real) - 1 for size, real in found.items() if not isinstance(size, int))
                wrong += len(mistakes(found))
    return claims, wrong
