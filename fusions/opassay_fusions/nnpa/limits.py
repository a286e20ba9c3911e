"""What each generation of the device can hold and do. The figures are zDNN's."""

from collections.abc import Sequence
from dataclasses import dataclass

from opassay.data.errors import UsageError
from opassay_fusions.analysis.sizes import Size
from opassay_fusions.nnpa.sticks import LAYOUTS, bytes_of, descriptor, rank_of

_LARGEST_TENSOR = 4 * 2**30
_LARGEST_KERNEL, _LARGEST_POOLED = 64, 1024
_LARGEST_STRIDE = {"Conv2D": 13, "AvgPool2D": 30, "MaxPool2D": 30}
_LARGEST_HIDDEN = {"LSTM": 8192, "GRU": 10880}


@dataclass(frozen=True)
class Machine:
    """Each objection is a clause that says why not, or None."""

    name: str
    longest: tuple[int, int, int, int]
    """Along each of the device's axes."""
    lacks: tuple[str, ...] = ()

    def objection_to_operator(self, op_type: str) -> str | None:
        return f"{self.name} has no {op_type}; z17 does" if op_type in self.lacks else None

    def objection_to_tensor(self, shape: Sequence[Size], layout: str) -> str | None:
        """A dynamic size counts as 1, so only the device can find it too large."""
        if layout not in LAYOUTS or len(shape) != rank_of(layout):
            return f"a tensor of rank {len(shape)} has no {layout} layout"
        least = [size if isinstance(size, int) else 1 for size in shape]
        for size, limit in zip(descriptor(least, layout), self.longest, strict=True):
            if not 0 < size <= limit:
                return f"{list(shape)} has a dimension of {size:,}, and {self.name} takes 1 to {limit:,} there"
        if (size := bytes_of(least, layout)) > _LARGEST_TENSOR:
            return f"{list(shape)} takes {size / 2**30:,.1f} GiB in sticks, and {self.name} takes 4"
        return None


MACHINES = {
    "z16": Machine("z16", (32_768,) * 4, lacks=("Gelu", "Sqrt")),
    "z17": Machine("z17", (32_768, 32_768, 1_048_576, 2_097_152)),
}


def machine_of(generation: float) -> Machine:
    if (name := f"z{generation:g}") not in MACHINES:
        raise UsageError(f"There is no NNPA in a {name}. Write onnx-to-zhigh:z=16 or onnx-to-zhigh:z=17.")
    return MACHINES[name]


def objection_to_window(
    op_type: str, image: Sequence[Size], kernel: Sequence[Size], strides: Sequence[int]
) -> str | None:
    if op_type != "Conv2D" and not all(isinstance(size, int) and size <= _LARGEST_POOLED for size in image):
        return f"it pools an image of {list(image)}, and the device takes a fixed size of up to {_LARGEST_POOLED:,}"
    if not all(isinstance(size, int) and size <= _LARGEST_KERNEL for size in kernel):
        return f"its kernel is {list(kernel)}, and the device takes a fixed size of up to {_LARGEST_KERNEL}"
    if max(strides, default=1) > _LARGEST_STRIDE.get(op_type, 1):
        return f"its strides are {list(strides)}, and the device takes up to {_LARGEST_STRIDE[op_type]}"
    return None


def objection_to_state(op_type: str, hidden: Size) -> str | None:
    if isinstance(hidden, int) and hidden <= _LARGEST_HIDDEN[op_type]:
        return None
    return f"its hidden size is {hidden}, and the device takes a fixed one of up to {_LARGEST_HIDDEN[op_type]:,}"
