"""Graph passes for ONNX. Each takes an `onnx.ModelProto` and returns the rewritten one."""

from opassay_fusions.passes.activation_scaling import activation_scaling
from opassay_fusions.passes.glu import glu
from opassay_fusions.passes.onnx_to_zhigh import onnx_to_zhigh
from opassay_fusions.passes.rope import rope
from opassay_fusions.passes.rope_tables import rope_tables_fp32
from opassay_fusions.passes.shape_chains import shape_chains
from opassay_fusions.passes.zhigh_to_onnx import zhigh_to_onnx

__all__ = ["activation_scaling", "glu", "onnx_to_zhigh", "rope", "rope_tables_fp32", "shape_chains", "zhigh_to_onnx"]
