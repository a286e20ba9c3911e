"""What the passes must find in the real exports, and a way to run a model as a user would."""

import os
from pathlib import Path

import numpy as np
import onnx

from opassay_fusions import shape_chains
from opassay_suites.graphs import chain, steps_of
from tests.corpus.chains import evaluated, random_chain

HERE = Path(__file__).parent
# RoPEs and GLUs.
MODELS = {"flux2": (4, 3), "flux": (4, 0), "gpt_oss": (4, 2), "llama": (4, 2), "gptj": (4, 0), "roberta": (0, 0)}
EXPORTS = {
    path: (2, int(not path.name.startswith(("gptj", "gpt_neox")))) for path in sorted(HERE.glob("exports/*.onnx"))
}


def text_inputs(batch, length, start=0):
    ids = np.random.default_rng(0).integers(3, 32, (batch, length))
    positions = start + np.arange(length) + np.arange(batch)[:, None]
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "position_ids": positions}


def on_onnxruntime(model, feeds):
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    onnx.checker.check_model(model, full_check=True)
    session = onnxruntime.InferenceSession(model.SerializeToString())
    return session.run(None, {info.name: feeds[info.name] for info in session.get_inputs()})


def chain_outcome(seed):
    """Whether the pass changed a random chain, kept its result, and then left it alone."""
    shape, steps = random_chain(seed)
    model = shape_chains(chain(shape, steps))
    simple = steps_of(model)
    return (
        simple != steps,
        np.array_equal(evaluated(shape, simple), evaluated(shape, steps)),
        shape_chains(model) == model,
    )
