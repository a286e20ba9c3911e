"""Exports one seeded layer of several transformers architectures, with dynamic shapes and tables computed at run time.

python tests/corpus/exports/export.py. A file is named after its architecture and its exporter. Made with torch 2.13
and transformers 5.27.
"""

from pathlib import Path

import onnx
import torch
import transformers

SIZES = {"hidden_size": 32, "num_attention_heads": 2, "num_key_value_heads": 2, "intermediate_size": 24}
COMMON = {"num_hidden_layers": 1, "vocab_size": 32, "pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 2}
EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 2, "experts_implementation": "batched_mm"}
# The architecture, its own settings, and TorchScript's opset, or None for dynamo.
EXPORTS = [
    ("llama", {"head_dim": 64}, None),
    ("glm", {"head_dim": 16}, None),
    ("cohere", {}, None),
    ("llama", {}, 14),
    ("gptj", {"rotary_dim": 8, "n_positions": 32}, 14),
    ("phi3", {}, 17),
    ("gemma2", {"head_dim": 16}, 17),
    ("gpt_neox", {}, 17),
    ("modernbert", {"cls_token_id": 3, "sep_token_id": 4}, 17),
    ("gpt_oss", {"head_dim": 16} | EXPERTS, 17),
]
NAMES = ["input_ids", "attention_mask", "position_ids"]


class Positional(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids, mask, positions):
        return self.model(input_ids=ids, attention_mask=mask, position_ids=positions)[0]


@torch.no_grad()
def export(family, settings, opset):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, use_cache=False, **SIZES | COMMON | settings)
    model = Positional(transformers.AutoModel.from_config(config, attn_implementation="eager")).eval()
    for name, weight in model.named_parameters():
        if weight.ndim > 1:
            weight.normal_(std=1 if "embed" in name else weight.shape[1] ** -0.5)
        if "q_proj" in name:  # Trained attention is sharp. Spread over every position, it would average errors away.
            weight *= 4
    args = torch.randint(3, 32, (3, 12)), torch.ones(3, 12, dtype=torch.long), torch.arange(12).repeat(3, 1)
    path, axes = (
        Path(__file__).parent / f"{family}_{'torchscript' if opset else 'dynamo'}.onnx",
        {0: "batch", 1: "length"},
    )
    options = {"dynamo": False, "opset_version": opset, "dynamic_axes": dict.fromkeys(NAMES, axes)}
    if not opset:
        options = {"dynamic_shapes": [axes] * 3, "external_data": False, "verbose": False}
    torch.onnx.export(model, args, path, input_names=NAMES, output_names=["hidden"], **options)
    proto = onnx.load(path)
    for part in (proto.graph, *proto.graph.node, *proto.graph.input, *proto.graph.output, *proto.graph.value_info):
        part.ClearField("metadata_props")  # Stack traces are bulky, and hold local paths.
        part.ClearField("doc_string")
    onnx.save(proto, path)


if __name__ == "__main__":
    for entry in EXPORTS:
        export(*entry)
