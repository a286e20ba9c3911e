"""Fuses a rotary position embedding into ONNX's `RotaryEmbedding`."""

import math
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from opassay.data.passes import Account, Pass
from opassay_fusions.analysis.columns import Columns
from opassay_fusions.analysis.facts import FLOATS, constant, fact
from opassay_fusions.analysis.features import MOVES, Sums, tail_of
from opassay_fusions.analysis.rotation import NoRotation, Rotation, Selection, rotation_in
from opassay_fusions.analysis.sizes import Shape, broadcast_shapes, padded
from opassay_fusions.analysis.structure import inputs_of, maker, outside_use
from opassay_fusions.rewriting import Refused, literal, rewrite_each

_ROOTS = ("Add", "Sub", "Concat", "Reshape", "Flatten")
_PATTERNS = [
    f"{layout}{form}" for layout in ("rotate-half", "interleaved") for form in ("", ", half table", ", partial")
]


@dataclass(frozen=True)
class _Rope:
    root: ir.Node
    rotation: Rotation

    @property
    def pattern(self) -> str:
        rotation = self.rotation
        partial = 2 * len(rotation.cos.columns) < len(rotation.x.columns)
        form = ", partial" if partial else "" if rotation.full_tables else ", half table"
        return ("interleaved" if rotation.interleaved else "rotate-half") + form


class _Fusion:
    """One run of the pass. Every layer shares the same tables, so each is proved and prepared once."""

    def __init__(self) -> None:
        self._columns = Columns()
        self._tables: dict[Hashable, ir.Value] = {}

    def match(self, root: ir.Node) -> _Rope | None:
        found = self._match(root)
        # The rotation may be only the first features of a partial one, which is then fused whole.
        for user in root.outputs[0].consumers() if found else ():
            try:
                if (
                    user.op_type == "Concat"
                    and not user.domain
                    and len(root.outputs[0].uses()) == 1
                    and self._match(user)
                ):
                    return None
            except Refused:
                continue
        return found

    def _match(self, root: ir.Node) -> _Rope | None:
        result = root.outputs[0]
        if not _adds_products(result) or fact(result).dtype not in FLOATS:
            return None
        if tail_of(result, 1) is None:
            _refuse_lookalike(root, "the size of the last axis is not static")
            return None
        sums = Sums()
        terms = sums.read(result)
        try:
            rotation = rotation_in(sums, terms, self._columns)
        except NoRotation as reason:
            raise Refused(str(reason), about=sums.arithmetic[0]) from None
        if rotation is None:
            _refuse_lookalike(root, "the two products do not take their features from one tensor's last axis")
            return None
        if fact(result).dtype is ir.DataType.DOUBLE:
            raise Refused("RotaryEmbedding does not take fp64", about=sums.arithmetic[0])
        if use := outside_use([x for x in _steps(root, sums.arithmetic) if x is not result], root):
            raise Refused(use, about=sums.arithmetic[0])
        return _Rope(root, rotation)

    def build(self, op: Any, match: _Rope) -> ir.Value:
        rotation, result = match.rotation, fact(match.root.outputs[0])
        assert result.dtype is not None
        x, features, pairs = _selected(op, rotation.x, result.dtype), len(rotation.x.columns), len(rotation.cos.columns)
        lead = _leading(rotation.x)
        varied = padded(broadcast_shapes(*map(_leading, (rotation.cos, rotation.sin))), len(lead))
        if broadcast_shapes(lead, varied) != lead:  # The tables may stretch x, which RotaryEmbedding would not do.
            for table in (rotation.cos, rotation.sin):
                sizes = op.Shape(table.value, end=len(_leading(table)))
                x = op.Expand(x, op.Concat(sizes, literal(op, [1]), axis=0))
            lead = broadcast_shapes(lead, varied)
        attributes = {
            "interleaved": int(rotation.interleaved),
            "rotary_embedding_dim": 2 * pairs if 2 * pairs < features else 0,
        }
        heads = None
        if len(lead) == 3:
            heads = 1 if varied[1] == 1 else 2 if varied[2] == 1 and isinstance(lead[2], int) else None
        tables = []
        for table in (rotation.cos, rotation.sin):
            key = match.root.graph, table, result.dtype, heads, tuple(n for i, n in enumerate(lead) if i != heads)
            if key not in self._tables:
                self._tables[key] = _table(op, table, result.dtype, x, lead, heads)
            tables.append(self._tables[key])
        if heads == 1:
            return op.RotaryEmbedding(x, *tables, **attributes)
        if heads == 2:
            joined = op.Reshape(x, literal(op, [0, 0, lead[2] * features]))
            rotated = op.RotaryEmbedding(joined, *tables, num_heads=lead[2], **attributes)
            return op.Reshape(rotated, literal(op, [0, 0, lead[2], features]))
        rotated = op.RotaryEmbedding(op.Reshape(x, literal(op, [1, 1, -1, features])), *tables, **attributes)
        return op.Reshape(rotated, op.Shape(x), allowzero=1)


def _adds_products(value: ir.Value, depth: int = 6, inside: bool = False) -> bool:
    """A quick test that spares most nodes the full reading."""
    node = maker(value, "Add", "Sub", "Mul", *MOVES)
    if node is None or not depth or node.op_type == "Mul":
        return inside and node is not None and node.op_type == "Mul"
    if node.op_type in ("Add", "Sub"):
        return not inside and all(_adds_products(x, 4, True) for x in inputs_of(node))
    return any(_adds_products(x, depth - 1, inside) for x in inputs_of(node)[: 2 if node.op_type == "Concat" else 1])


def _refuse_lookalike(root: ir.Node, reason: str) -> None:
    """Of all the sums of two products, those that hold Concat(Neg(...), ...) were probably meant to be rotations."""
    for product in filter(None, (maker(x, "Mul") for x in root.inputs)) if root.op_type in ("Add", "Sub") else ():
        for turned in (maker(x, "Concat") for x in product.inputs):
            if turned is not None and any(maker(x, "Neg") is not None for x in turned.inputs):
                unknown = [x.name for x in inputs_of(product) if fact(x).shape is None]
                raise Refused(f"the shape of '{unknown[0]}' is not known" if unknown else reason)


def _steps(root: ir.Node, arithmetic: list[ir.Value]) -> list[ir.Value]:
    """The products and sums, with the moves that follow them."""
    steps = list(arithmetic)
    for value in steps:
        for user in value.consumers() if value.producer() is not root else ():
            if user.op_type in MOVES and user is not root and _leads_to(user, root, 6):
                steps += [y for y in user.outputs if y not in steps]
    return steps


def _leads_to(node: ir.Node, root: ir.Node, depth: int) -> bool:
    return node is root or (depth > 0 and any(_leads_to(following, root, depth - 1) for following in node.successors()))


def _leading(selection: Selection) -> Shape:
    return fact(selection.value).dims[: -selection.rank or None]


def _selected(op: Any, selection: Selection, dtype: ir.DataType) -> ir.Value:
    """The selection as the last axis of a tensor."""
    value, columns = selection.value, list(selection.columns)
    count = math.prod(tail_of(value, selection.rank) or ())
    if (content := constant(value)) is not None:
        table = content.reshape((*_leading(selection), count))[..., columns].astype(np.float64)  # type: ignore[arg-type]
        return literal(op, -table if selection.negated else table, dtype)
    if selection.rank != 1 or not fact(value).dims:
        value = op.Reshape(value, literal(op, [0] * len(_leading(selection)) + [count]))
    step = columns[1] - columns[0] if len(columns) > 1 else 1
    if step < 1 or columns != list(range(columns[0], columns[-1] + 1, step)):
        value = op.Gather(value, literal(op, columns), axis=-1)
    elif len(columns) < count:
        value = op.Slice(value, *(literal(op, [n]) for n in (columns[0], columns[-1] + 1, -1, step)))
    value = value if fact(selection.value).dtype is dtype else op.Cast(value, to=int(dtype))
    return op.Neg(value) if selection.negated else value


def _table(op: Any, table: Selection, dtype: ir.DataType, x: ir.Value, lead: Shape, heads: int | None) -> ir.Value:
    """As RotaryEmbedding wants it: [batch, positions, pairs], with no axis broadcast."""
    value, own, pairs = _selected(op, table, dtype), list(_leading(table)), len(table.columns)
    axes = [axis for axis in range(len(lead)) if axis != heads]
    if heads is not None and (position := heads - len(lead) + len(own)) >= 0:
        value = op.Squeeze(value, literal(op, [position]))
        del own[position]
    wanted = [lead[axis] for axis in axes]
    if own != wanted and all(isinstance(size, int) for size in wanted):
        value = op.Expand(value, literal(op, [*wanted, pairs]))
    elif own != wanted:
        value = op.Expand(value, op.Concat(op.Gather(op.Shape(x), literal(op, axes)), literal(op, [pairs]), axis=0))
    return op.Reshape(value, literal(op, [1, -1, pairs])) if heads is None else value


def _run(model: ir.Model) -> Account:
    fusion = _Fusion()
    return rewrite_each(model, _ROOTS, fusion.match, fusion.build, opset=23)


rope = Pass("rope", _run, _PATTERNS, after=["glu"])
