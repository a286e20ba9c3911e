"""onnxruntime, on any execution provider."""

import ctypes
import json
import math
import os
import re
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from opassay.runners.inside import EVERY_OPTIMISER
from opassay.runners.protocol import Build, NoSuchDevice, Placement, Refusal, declined, device_name

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # It is read at import.

import onnxruntime as ort

ort.disable_telemetry_events()

_CPU = "CPUExecutionProvider"
# onnxruntime keeps shape arithmetic on the CPU on purpose. A float tensor larger than this is real work.
_SHAPE_SIZED = 8
_UNSUPPORTED = re.compile(r"NOT_IMPLEMENTED|not (implemented|supported)|unsupported", re.IGNORECASE)

# The rewrite rules of onnxruntime 1.32. They run inside one transformer, and so are not in its log.
_RULES = """
    EliminateIdentity EliminateSlice UnsqueezeElimination EliminateDropout ExpandElimination CastElimination
    CastChainElimination PreShapeNodeElimination NoopElimination DivMulFusion FuseReluClip GemmSumFusion
    GemmTransposeFusion NotWhereFusion ConvAddFusion ConvMulFusion ConvBNFusion Pad_Fusion
    MatMul_BatchNormalization_Fusion LabelEncoderFusion ClipQuantRewrite ReluQuantRewrite
"""


class OnnxRuntime:
    @staticmethod
    def optimisers(build: Build) -> list[str]:
        """In the order in which they run. Its log names them all, whatever the model."""
        from onnx import parser

        model = parser.parse_model(
            '<ir_version: 8, opset_import: ["": 13]> g (float[1] x) => (float[1] y) {y = Neg(x)}'
        )
        options = ort.SessionOptions()
        options.log_severity_level = 1
        with tempfile.TemporaryFile() as log:
            usual = os.dup(2)
            os.dup2(log.fileno(), 2)
            try:
                ort.InferenceSession(model.SerializeToString(), options, providers=[_provider_named(build.provider)])
            finally:
                os.dup2(usual, 2)
                os.close(usual)
            log.seek(0)
            logged = re.findall(r"GraphTransformer (\w+) modified", log.read().decode(errors="replace"))
        # Switching off a whole set of rules is the last resort, for a rule that is newer than the list.
        sets = [name for name in logged if "RuleBased" in name]
        return list(dict.fromkeys([*sets, *_RULES.split(), *logged]))

    @staticmethod
    def workaround(disabled: Sequence[str]) -> str:
        if EVERY_OPTIMISER in disabled:
            return "options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL"
        return f"onnxruntime.InferenceSession(model, disabled_optimizers={json.dumps(list(disabled))})"

    @staticmethod
    def script(build: Build) -> str:
        provider = _provider_named(build.provider)
        return (
            'os.environ["ORT_DISABLE_TELEMETRY"] = "1"\n'
            "import onnxruntime\n\n"
            'print("onnxruntime", onnxruntime.__version__)\n'
            f"session = onnxruntime.InferenceSession(model, providers=[{(provider, _settings(provider))!r}])\n"
            "return lambda: session.run(None, {x.name: inputs[x.name] for x in session.get_inputs()})\n"
        )

    def __init__(self, build: Build) -> None:
        self._build, self._provider = build, _provider_named(build.provider)
        # Only the profile says which provider ran each node.
        self._scratch = tempfile.TemporaryDirectory(prefix="opassay-") if self._provider != _CPU else None
        try:
            self._session = self._open(optimise=True)
        except Exception as error:
            try:
                self._open(optimise=False)
            except Exception:
                raise declined("onnxruntime cannot load the model", error) from None
            raise  # It takes the model, and its optimiser breaks it.
        if self._provider not in self._session.get_providers():
            raise Refusal(f"onnxruntime could not start {self._provider}, and fell back to the CPU. Check its drivers.")
        self._session.disable_fallback()

    def _open(self, optimise: bool) -> Any:
        options = ort.SessionOptions()
        options.log_severity_level = 3
        # Idle workers would otherwise spin while the truth is computed.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        if not optimise or EVERY_OPTIMISER in self._build.disabled:
            options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        if self._scratch:
            options.enable_profiling = True
            options.profile_file_prefix = str(Path(self._scratch.name) / "profile")
        return ort.InferenceSession(
            str(self._build.model),
            options,
            providers=[(self._provider, _settings(self._provider))],
            disabled_optimizers=list(self._build.disabled),
        )

    def run(self, feeds: Mapping[str, np.ndarray]) -> list[np.ndarray]:
        try:
            values = self._session.run_with_ort_values(None, {name: _value(x) for name, x in feeds.items()})
        except Exception as error:
            if _UNSUPPORTED.search(str(error)):
                raise declined("onnxruntime cannot run the model", error) from None
            raise
        return [_array(value) for value in values]

    def placement(self) -> Placement:
        if self._provider == _CPU:
            dtype = self._build.dtype
            widened = f"onnxruntime's CPU provider computes {dtype} graphs mostly in fp32"
            return Placement("cpu", widened=widened if dtype in ("fp16", "bf16") else None)
        events = json.loads(Path(self._session.end_profiling()).read_bytes())
        nodes = list({e["name"]: e["args"] for e in events if "provider" in e.get("args", {})}.values())
        return placement_of(nodes, self._provider)


def placement_of(nodes: list[dict[str, Any]], provider: str) -> Placement:
    """`nodes` are the profile's records of the executed nodes."""

    def works(node: dict[str, Any]) -> bool:
        outputs = [pair for entry in node.get("output_type_shape", []) for pair in entry.items()]
        return any(kind not in ("int64", "bool") and math.prod(shape) > _SHAPE_SIZED for kind, shape in outputs)

    strays = [node for node in nodes if node["provider"] != provider]
    if nodes and len(strays) == len(nodes):
        raise Refusal(
            f"{provider} took none of the model's nodes, and the CPU ran them all. Choose another --provider."
        )
    fallback = None
    if working := [node["op_name"] for node in strays if works(node)]:
        fallback = f"{len(working)} of {len(nodes)} nodes fell back to the CPU ({', '.join(sorted(set(working)))})"
    return Placement(device_name(provider), fallback)


def _settings(provider: str) -> dict[str, str]:
    """CUDA multiplies fp32 in TF32 unless told not to."""
    return {"use_tf32": "0"} if provider == "CUDAExecutionProvider" else {}


def _provider_named(name: str | None) -> str:
    available = ort.get_available_providers()
    for provider in available:
        if device_name(provider) == device_name(name):
            return str(provider)
    raise NoSuchDevice(
        f"This onnxruntime has no provider '{name}'. Choose from {', '.join(available)}, "
        "or install a build that has it (for CUDA, the `gpu` extra)."
    )


def _value(array: np.ndarray) -> Any:
    if array.dtype.type.__module__ == "numpy":
        return ort.OrtValue.ortvalue_from_numpy(array)
    from onnx import helper, numpy_helper

    if len(numpy_helper.from_array(array).raw_data) < array.nbytes:
        raise Refusal(f"onnxruntime cannot be given {array.dtype} inputs from Python.")
    bits = array.view(f"u{array.itemsize}")
    return ort.OrtValue.ortvalue_from_numpy_with_onnx_type(bits, helper.np_dtype_to_tensor_dtype(array.dtype))


def _array(value: Any) -> np.ndarray:
    if re.fullmatch(r"tensor\((float|float16|double|bool|u?int(8|16|32|64))\)", value.data_type()):
        return np.array(value.numpy())
    from onnx import TensorProto, numpy_helper

    raw = ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes())
    return numpy_helper.to_array(TensorProto(dims=value.shape(), data_type=value.element_type(), raw_data=raw))
