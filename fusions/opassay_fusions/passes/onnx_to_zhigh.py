"""Places on NNPA every operator that provably may run there."""

import onnx_ir as ir

from opassay.data.errors import UsageError
from opassay.data.passes import Account, Pass
from opassay_fusions.analysis.dimensions import DimAnalysis
from opassay_fusions.nnpa.building import Builder
from opassay_fusions.nnpa.conversions import tidy
from opassay_fusions.nnpa.dialect import BACKEND, MACHINE
from opassay_fusions.nnpa.limits import machine_of
from opassay_fusions.nnpa.lowering import PATTERNS, SEVERAL, SINGLE, lower
from opassay_fusions.nnpa.summary import summarise
from opassay_fusions.rewriting import prepare


class _StaticOnly(DimAnalysis):
    """What a compiler knows without the analysis: no dynamic size is equal to another."""

    def same_dim(self, a: ir.Value, i: int, b: ir.Value, j: int) -> bool:
        shape = self.shape(a)
        return shape is not None and isinstance(shape[i], int) and super().same_dim(a, i, b, j)


def _run(model: ir.Model, z: float, analysis: float) -> Account:
    machine = machine_of(z)
    if analysis not in (0, 1):
        raise UsageError(f"analysis={analysis:g} means nothing. Write onnx-to-zhigh:analysis=0 to switch it off.")
    prepare(model)
    model.graph.sort()
    builder = Builder(model)
    fused = lower(builder, _StaticOnly(model), machine, SEVERAL)
    # Only now, since the first phase has replaced values that an earlier analysis would know nothing of.
    single = lower(builder, (DimAnalysis if analysis else _StaticOnly)(model), machine, SINGLE)
    tidy(model)
    model.metadata_props[MACHINE] = max(machine.name, model.metadata_props.get(MACHINE, ""))
    return Account(fused.fired + single.fired, single.refused)


onnx_to_zhigh = Pass(
    "onnx-to-zhigh",
    _run,
    PATTERNS,
    after=["glu", "rope", "shape-chains", "rope-tables-fp32", "activation-scaling"],
    by_default=False,
    options={"z": 16, "analysis": 1},
    backend=BACKEND,
    summarise=summarise,
)
