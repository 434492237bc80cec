"""Export distilgpt2 to ONNX, with its key-value cache as inputs and outputs.

pip install torch transformers onnxscript
python examples/gpt2/export.py FOLDER
"""

import sys
from pathlib import Path

import torch
import transformers

NAME = "distilbert/distilgpt2"


class Step(torch.nn.Module):
    """From new tokens and each layer's past keys and values, to logits and the longer cache."""

    def __init__(self) -> None:
        super().__init__()
        self.model = transformers.GPT2LMHeadModel.from_pretrained(NAME)

    def forward(self, input_ids, past):
        cache = transformers.DynamicCache()
        for layer, (keys, values) in enumerate(zip(past[::2], past[1::2], strict=True)):
            cache.update(keys, values, layer)
        logits = self.model(input_ids, past_key_values=cache, use_cache=True).logits
        return logits, *(x for layer in cache.layers for x in (layer.keys, layer.values))


def export(folder: Path) -> Step:
    step = Step().eval()
    config = step.model.config
    names = [f"{kind}{layer}" for layer in range(config.n_layer) for kind in ("keys", "values")]
    past = [torch.zeros(2, config.n_head, 5, config.n_embd // config.n_head) for _ in names]
    torch.onnx.export(
        step,
        (torch.zeros(2, 3, dtype=torch.int64), past),
        folder / "distilgpt2.onnx",
        input_names=["input_ids", *(f"past_{name}" for name in names)],
        output_names=["logits", *names],
        dynamic_shapes=({0: "batch", 1: "tokens"}, [{0: "batch", 2: "past"} for _ in names]),
    )
    transformers.AutoTokenizer.from_pretrained(NAME).backend_tokenizer.save(
        str(folder / "tokenizer.json")
    )
    return step


if __name__ == "__main__":
    destination = Path(sys.argv[1])
    destination.mkdir(parents=True, exist_ok=True)
    export(destination)
