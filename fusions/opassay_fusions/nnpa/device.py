"""The device's operators. Each reads DLFloat16 from sticks, computes without rounding, and rounds its result once.

They share nothing with the operators that give the truth.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from opassay.data.errors import UsageError
from opassay_fusions.nnpa.dialect import BINARY, UNARY
from opassay_fusions.nnpa.dlfloat16 import decode, encode
from opassay_fusions.nnpa.limits import objection_to_state, objection_to_window
from opassay_fusions.nnpa.sticks import Stuck, unstick

Attributes = Mapping[str, Any]


class Illegal(UsageError):
    """The device would refuse an operation, or get it wrong. It is a `UsageError` so as to pass the interpreter."""


def require(objection: str | None) -> None:
    if objection:
        raise Illegal(objection)


@dataclass(frozen=True)
class Operator:
    run: Callable[..., Tensor | Sequence[Tensor]]
    forms: Sequence[Sequence[str]] = ()
    """The layouts of the operands that it takes. Without any, it takes operands that are alike."""
    results: Sequence[str] = ()
    """Their layouts; by default that of the first operand."""


def compute(op_type: str, attributes: Attributes, operands: Sequence[Stuck | None]) -> list[tuple[Tensor, str]]:
    """The results before they are rounded, each with its layout."""
    if op_type not in OPERATORS:
        raise Illegal("the device has no such operator")
    entry, given = OPERATORS[op_type], [z for z in operands if z is not None]
    layouts = [z.layout for z in given]
    if not entry.forms and len({z.shape for z in given}) > 1:
        raise Illegal(
            f"it is given {' and '.join(str(list(z.shape)) for z in given)}, and the device does not broadcast"
        )
    forms = entry.forms or [layouts[:1] * len(operands)]
    if not any(
        all(z is None or z.layout == layout for z, layout in zip(operands, form, strict=False)) for form in forms
    ):
        raise Illegal(f"it is given sticks in {', '.join(layouts)}, and would read them as {', '.join(forms[0])}")
    results = entry.run(attributes, *(z and torch.from_numpy(unstick(z)).double() for z in operands))
    return list(zip([results] if isinstance(results, Tensor) else results, entry.results or layouts[:1], strict=False))


def _matmul(attributes: Attributes, a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    if a.shape[-1] != b.shape[-2] or (b.ndim == 3 and len(a) != len(b)):
        raise Illegal(f"it multiplies {list(a.shape)} by {list(b.shape)}, and the device does not broadcast a stack")
    return a @ b if bias is None else a @ b + _along(bias, b.shape[-1])


def _along(row: Tensor, length: int) -> Tensor:
    if row.shape != (length,):
        raise Illegal(f"it is given {list(row.shape)} for {length} channels, and the device does not broadcast")
    return row


def _softmax(attributes: Attributes, x: Tensor) -> Tensor:
    """Along the sticks, whatever the node says."""
    return x.log_softmax(-1) if attributes.get("activation") == "log" else x.softmax(-1)


def _padded(op_type: str, attributes: Attributes, x: Tensor, kernel: Sequence[int], fill: float = 0.0) -> Tensor:
    require(objection_to_window(op_type, x.shape[2:], kernel, attributes["strides"]))
    widths: list[int] = []
    for size, length, stride in zip(x.shape[2:], kernel, attributes["strides"], strict=True):
        total = max((math.ceil(size / stride) - 1) * stride + length - size, 0)
        widths[:0] = total // 2, total - total // 2
    return x if attributes["auto_pad"] == "VALID" else F.pad(x, widths, value=fill)


def _conv(attributes: Attributes, x: Tensor, w: Tensor, bias: Tensor | None = None) -> Tensor:
    bias = bias if bias is None else _along(bias, len(w))
    y = F.conv2d(_padded("Conv2D", attributes, x, w.shape[2:]), w, bias, attributes["strides"])
    return y.relu() if attributes.get("activation") == "relu" else y


def _max_pool(attributes: Attributes, x: Tensor) -> Tensor:
    kernel = attributes["kernel_shape"]
    return F.max_pool2d(_padded("MaxPool2D", attributes, x, kernel, -math.inf), kernel, attributes["strides"])


def _average_pool(attributes: Attributes, x: Tensor) -> Tensor:
    kernel = attributes["kernel_shape"]
    sums, counts = (
        F.avg_pool2d(_padded("AvgPool2D", attributes, y, kernel), kernel, attributes["strides"])
        for y in (x, torch.ones_like(x[:1, :1]))
    )
    return sums / counts


def _mean(attributes: Attributes, x: Tensor) -> Tensor:
    require(objection_to_window("MeanReduce2d", x.shape[2:], (), ()))
    return x.mean((2, 3), keepdim=True)


def _batch_norm(attributes: Attributes, x: Tensor, gain: Tensor, shift: Tensor) -> Tensor:
    return x * _along(gain, x.shape[1])[:, None, None] + _along(shift, x.shape[1])[:, None, None]


def _rounded(x: Tensor) -> Tensor:
    return torch.from_numpy(decode(encode(x.numpy()))).double()


def _lstm_step(given: Tensor, fed_back: Tensor, h: Tensor, c: Tensor) -> list[Tensor]:
    inward, outward, forget, cell = (given + fed_back).chunk(4, -1)
    c = forget.sigmoid() * c + inward.sigmoid() * cell.tanh()
    return [outward.sigmoid() * c.tanh(), c]


def _gru_step(given: Tensor, fed_back: Tensor, h: Tensor) -> list[Tensor]:
    (update, reset, _), new = (given + fed_back).sigmoid().chunk(3, -1), slice(2 * h.shape[-1], None)
    return [torch.lerp((given[:, new] + reset * fed_back[:, new]).tanh(), h, update)]


def _recurrent(op_type: str, step: Callable[..., list[Tensor]], states: int) -> Operator:
    """As in zDNN, a step is two products and an activation, and each of them leaves its result in DLFloat16."""

    def run(attributes: Attributes, x: Tensor, w: Tensor, r: Tensor, *rest: Tensor | None) -> list[Tensor]:
        require(objection_to_state(op_type, r.shape[2]))
        bias, *initial = [*rest, None, None, None][: 1 + states]
        biases = (x.new_zeros(len(w), 2 * w.shape[1]) if bias is None else bias).chunk(2, -1)
        sequences, finals = [], []
        for d in range(len(w)):
            backward = d == 1 or attributes["direction"] == "reverse"
            state = [x.new_zeros(x.shape[1], r.shape[2]) if s is None else s[d] for s in initial]
            outputs = []
            for given in _rounded((x.flip(0) if backward else x) @ w[d].T + biases[0][d]):
                state = list(map(_rounded, step(given, _rounded(state[0] @ r[d].T + biases[1][d]), *state)))
                outputs.append(state[0])
            sequences.append(torch.stack(outputs[::-1] if backward else outputs))
            finals.append(torch.stack(state))
        return [torch.stack(sequences, 1), *torch.stack(finals, 1)]

    return Operator(run, [("3DS", "3DS", "3DS", "2DS", "3DS", "3DS")], ("4D", "3DS", "3DS"))


def _plain(name: str) -> Operator:
    function = getattr(torch, {"Min": "minimum", "Max": "maximum"}.get(name, name.lower()))
    return Operator(lambda attributes, *xs: function(*xs))


OPERATORS = {
    **{name: _plain(name) for name in (*BINARY, *UNARY) if name != "Gelu"},
    "Gelu": Operator(lambda attributes, x: F.gelu(x, approximate=attributes["approximate"])),
    "Softmax": Operator(_softmax, [("3DS",), ("2D",), ("1D",)]),
    "MatMul": Operator(_matmul, [("3DS", "2D", "1D"), ("2D", "2D", "1D"), ("3DS", "3DS", "2DS")]),
    "Conv2D": Operator(_conv, [("NHWC", "HWCK", "1D")]),
    "MaxPool2D": Operator(_max_pool, [("NHWC",)]),
    "AvgPool2D": Operator(_average_pool, [("NHWC",)]),
    "MeanReduce2d": Operator(_mean, [("NHWC",)]),
    "BatchNorm": Operator(_batch_norm, [("NHWC", "1D", "1D")]),
    "LSTM": _recurrent("LSTM", _lstm_step, 2),
    "GRU": _recurrent("GRU", _gru_step, 1),
}
