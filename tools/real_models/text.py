"""Text models: encoders, decoders and a recurrent tagger."""

import runpy
from pathlib import Path

import numpy as np

from tools.real_models.exporting import by_onnxruntime, download, exported

_MINILM = "Xenova/all-MiniLM-L6-v2"


def _token_inputs(batch, length):
    """A batch of random tokens, whose rows after the first are padded."""
    ids = np.random.default_rng(length).integers(1000, 30000, (batch, length))
    lengths = np.linspace(length, 1 + length // 2, batch).astype(np.int64)
    mask = (np.arange(length) < lengths[:, None]).astype(np.int64)
    return {"input_ids": ids * mask, "attention_mask": mask, "token_type_ids": 0 * ids}


_SHAPES = ((1, 8), (1, 33), (3, 17), (16, 64), (1, 512), (2, 1))
_TOKENS = [_token_inputs(*shape) for shape in _SHAPES]


def minilm(path):
    import torch
    import transformers

    download(_MINILM, "onnx/model.onnx", path)
    model = transformers.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2").eval()
    for inputs in _TOKENS:
        tensors = {name: torch.from_numpy(x) for name, x in inputs.items()}
        yield inputs, [model(**tensors).last_hidden_state.detach().numpy()]


def minilm_int8(path):
    download(_MINILM, "onnx/model_quantized.onnx", path)
    return by_onnxruntime(path, _TOKENS)


def distilgpt2(path):
    import torch

    example = runpy.run_path(str(Path(__file__).parents[2] / "examples/gpt2/export.py"))
    step, random = example["export"](path.parent), np.random.default_rng(0)
    for batch, tokens, past in ((1, 7, 0), (1, 1, 7), (1, 1, 40), (3, 5, 9), (2, 33, 0)):
        ids = torch.from_numpy(random.integers(0, 50257, (batch, past + tokens)))
        cache = [torch.zeros(batch, 12, 0, 64)] * 12
        with torch.no_grad():
            cache = step(ids[:, :past], cache)[1:] if past else cache
            outputs = step(ids[:, past:], cache)
        names = [f"past_{kind}{layer}" for layer in range(6) for kind in ("keys", "values")]
        inputs = {"input_ids": ids[:, past:], **dict(zip(names, cache, strict=True))}
        yield {name: x.numpy() for name, x in inputs.items()}, [x.numpy() for x in outputs]


_SEQUENCES = {0: "batch", 1: "tokens"}


def _sequences(*names):
    cases = [_token_inputs(*shape) for shape in ((1, 128), (3, 17))]
    return [{name: inputs[name] for name in names} for inputs in cases]


def t5_encoder(path):
    import transformers

    model = transformers.T5EncoderModel.from_pretrained("google-t5/t5-small")
    return exported(model, path, _sequences("input_ids", "attention_mask"), _SEQUENCES, "states")


def lstm_tagger(path):
    """Two bidirectional layers of 256 over word embeddings. Its weights are seeded."""
    import torch
    from torch import nn

    class Tagger(nn.Module):
        def __init__(self):
            super().__init__()
            self.embedding, self.tags = nn.Embedding(30000, 128), nn.Linear(512, 32)
            self.lstm = nn.LSTM(128, 256, 2, batch_first=True, bidirectional=True)

        def forward(self, ids):
            return self.tags(self.lstm(self.embedding(ids))[0])

    torch.manual_seed(0)
    return exported(Tagger(), path, _sequences("input_ids"), _SEQUENCES, "logits")
