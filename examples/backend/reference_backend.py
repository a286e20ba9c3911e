"""ONNX's reference evaluator as a backend. Install it with `pip install ./examples/backend`."""

import onnx
from onnx.reference import ReferenceEvaluator

from opassay.backend import Build, Placement, Refusal


class Reference:
    def __init__(self, build: Build):
        if build.provider is not None:
            raise Refusal(f"The reference evaluator has no device '{build.provider}'. Leave --provider out.")
        try:
            self.evaluator = ReferenceEvaluator(onnx.load(build.model))
        except NotImplementedError as error:
            raise Refusal(f"The reference evaluator lacks an operator: {error}") from None

    def run(self, feeds):
        return self.evaluator.run(None, dict(feeds))

    def placement(self):
        return Placement("cpu")
