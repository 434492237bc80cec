"""The benchmark's models, and what each is asked to do."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tools.real_models import reference_cases

Inputs = dict[str, np.ndarray]
Run = Callable[[Inputs], Sequence[np.ndarray]]

_TEXTS = ((1, 8), (1, 32), (1, 128), (1, 512), (16, 64))
_PROMPT_TOKENS, _DECODED_TOKENS = 32, 16


class Case(NamedTuple):
    name: str
    # The timed job is given a way to run the model, and gives the output that is compared.
    job: Callable[[Run], np.ndarray]
    # The inputs' shapes, if the job has only one set of them. A peer may compile for those alone.
    shapes: dict[str, tuple[int, ...]] | None = None


def _once(name: str, inputs: Inputs) -> Case:
    return Case(name, lambda run: run(inputs)[0], {key: x.shape for key, x in inputs.items()})


def _first_reference(model: str) -> Iterator[Case]:
    """A batch of one, at the size that the model is usually given."""
    inputs, _ = next(reference_cases(model))
    yield _once("x".join(map(str, next(iter(inputs.values())).shape)), inputs)


def _texts(_: str) -> Iterator[Case]:
    for batch, tokens in _TEXTS:
        ids = np.random.default_rng(tokens).integers(1000, 30000, (batch, tokens))
        inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids}
        yield _once(f"{batch}x{tokens}", inputs)


def _batches(_: str) -> Iterator[Case]:
    for batch in (1, 4):
        images = np.random.default_rng(0).standard_normal((batch, 3, 224, 224), np.float32)
        yield _once(f"batch {batch}", {"images": images})


def _generation(_: str) -> Iterator[Case]:
    names = [f"past_{kind}{layer}" for layer in range(6) for kind in ("keys", "values")]
    random = np.random.default_rng(0)
    ids = random.integers(0, 50257, (1, _PROMPT_TOKENS + _DECODED_TOKENS))
    first_cache = [random.standard_normal((1, 12, _PROMPT_TOKENS, 64), np.float32) for _ in names]

    def decode(run: Run) -> np.ndarray:
        cache = first_cache
        for at in range(_PROMPT_TOKENS, ids.shape[1]):
            past = dict(zip(names, cache, strict=True))
            logits, *cache = run({"input_ids": ids[:, at : at + 1], **past})
        return logits

    empty = dict.fromkeys(names, np.zeros((1, 12, 0, 64), np.float32))
    yield _once(f"a prompt of {_PROMPT_TOKENS}", {"input_ids": ids[:, :_PROMPT_TOKENS], **empty})
    yield Case(f"decoding {_DECODED_TOKENS}", decode)


# The names are those of `tools.real_models`.
CASES: dict[str, Callable[[str], Iterator[Case]]] = {
    "minilm": _texts,
    "minilm-int8": _texts,
    "t5-small": _first_reference,
    "distilgpt2": _generation,
    "lstm": _first_reference,
    "resnet18": _batches,
    "resnet50": _batches,
    "resnet50-int8": _first_reference,
    "mobilenetv2-int8": _first_reference,
    "mobilenetv3": _first_reference,
    "efficientnet-b0": _first_reference,
    "convnext-t": _first_reference,
    "regnety": _first_reference,
    "densenet121": _first_reference,
    "unet": _first_reference,
    "dinov2-small": _first_reference,
    "swin-t": _first_reference,
    "whisper-tiny": _first_reference,
    "wav2vec2": _first_reference,
}
