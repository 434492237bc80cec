"""Pretrained models as ONNX files, each with what its own framework computes on a few inputs.

    python -m tools.real_models [NAME ...]

They are fetched from Hugging Face and exported once, into a folder under the user's cache. Making
them needs the `models` extra; reading them afterwards does not.
"""

import os
import runpy
import shutil
import sys
from pathlib import Path

import numpy as np
import platformdirs

FOLDER = Path(
    os.environ.get("KERNELMILL_TEST_MODELS") or platformdirs.user_cache_path("kernelmill-models")
)
_MINILM = "Xenova/all-MiniLM-L6-v2"


def _token_inputs(batch, length):
    """Rows after the first are padded."""
    ids = np.random.default_rng(length).integers(1000, 30000, (batch, length))
    lengths = np.linspace(length, 1 + length // 2, batch).astype(np.int64)
    mask = (np.arange(length) < lengths[:, None]).astype(np.int64)
    return {"input_ids": ids * mask, "attention_mask": mask, "token_type_ids": 0 * ids}


_SHAPES = ((1, 8), (1, 33), (3, 17), (16, 64), (1, 512), (2, 1))
_TOKENS = [_token_inputs(*shape) for shape in _SHAPES]


def _download(path, file):
    from huggingface_hub import hf_hub_download

    shutil.copyfile(hf_hub_download(_MINILM, file), path)


def _minilm(path):
    import torch
    import transformers

    _download(path, "onnx/model.onnx")
    model = transformers.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2").eval()
    for inputs in _TOKENS:
        tensors = {name: torch.from_numpy(x) for name, x in inputs.items()}
        yield inputs, [model(**tensors).last_hidden_state.detach().numpy()]


def _minilm_int8(path):
    import onnxruntime

    _download(path, "onnx/model_quantized.onnx")
    session = onnxruntime.InferenceSession(path)
    return [(inputs, session.run(None, inputs)) for inputs in _TOKENS]


def _resnet(path):
    import timm
    import torch

    model = timm.create_model(f"hf_hub:timm/{path.stem}.a1_in1k", pretrained=True).eval()
    names = {"input_names": ["images"], "output_names": ["logits"]}
    example = (torch.zeros(2, 3, 224, 224),)
    torch.onnx.export(model, example, path, dynamic_shapes=({0: "batch"},), **names)
    for batch in (1, 2, 5):
        images = np.random.default_rng(batch).standard_normal((batch, 3, 224, 224), np.float32)
        yield {"images": images}, [model(torch.from_numpy(images)).detach().numpy()]


def _distilgpt2(path):
    import torch

    example = runpy.run_path(str(Path(__file__).parents[1] / "examples/gpt2/export.py"))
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


MAKERS = {
    "minilm": _minilm,
    "minilm-int8": _minilm_int8,
    "resnet18": _resnet,
    "resnet50": _resnet,
    "distilgpt2": _distilgpt2,
}


def model_path(name):
    """The .onnx file, which is made if need be. Its external data, if any, is beside it."""
    path = FOLDER / name / f"{name}.onnx"
    if not path.with_name("complete").exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        for number, (inputs, outputs) in enumerate(MAKERS[name](path)):
            np.savez(path.with_name(f"case{number}.npz"), *outputs, **inputs)
        path.with_name("complete").touch()
    return path


def reference_cases(name):
    """Pairs of inputs by name and of outputs in order."""
    for file in sorted(model_path(name).parent.glob("case*.npz")):
        arrays = dict(np.load(file))
        count = sum(key.startswith("arr_") for key in arrays)
        outputs = [arrays.pop(f"arr_{number}") for number in range(count)]
        yield arrays, outputs


if __name__ == "__main__":
    for wanted in sys.argv[1:] or MAKERS:
        print(model_path(wanted))
