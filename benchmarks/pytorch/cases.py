"""Modules from timm and transformers, unchanged, with seeded weights and one request each."""

from collections.abc import Callable
from typing import Any, NamedTuple

import timm
import torch
import transformers


class Case(NamedTuple):
    module: torch.nn.Module
    # Makes the request with the module or with a compiled form of it, and gives one result.
    request: Callable[[Any], torch.Tensor]


def _images(name: str, batch: int = 1, size: int = 224) -> Case:
    images = torch.randn(batch, 3, size, size)
    return Case(timm.create_model(name), lambda module: module(images))


def _tokens(module: torch.nn.Module, batch: int, length: int) -> Case:
    ids, mask = torch.randint(1000, 20000, (batch, length)), torch.ones(batch, length).long()
    mask[-1, -length // 8 :] = 0
    return Case(module, lambda module: module(input_ids=ids, attention_mask=mask)[0])


def _minilm(batch: int = 1, length: int = 128) -> Case:
    """With no dropout, whose masks Inductor would draw in its own way."""
    sizes = {"hidden_size": 384, "num_hidden_layers": 6, "intermediate_size": 1536}
    sizes |= {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    return _tokens(transformers.BertModel(transformers.BertConfig(**sizes)), batch, length)


def _smollm2() -> torch.nn.Module:
    config = transformers.LlamaConfig(
        vocab_size=49152,
        hidden_size=576,
        intermediate_size=1536,
        num_hidden_layers=30,
        num_attention_heads=9,
        num_key_value_heads=3,
        tie_word_embeddings=True,
    )
    return transformers.LlamaForCausalLM(config)


def _decoding_step(past: int = 128) -> Case:
    """One token after a prompt, whose cache each request starts from."""
    module, ids = _smollm2().eval(), torch.randint(1000, 20000, (1, past + 1))
    with torch.no_grad():
        cache = module(ids[:, :past]).past_key_values
    layers, token = [(x.keys, x.values) for x in cache.layers], ids[:, past:].clone()

    def request(module: Any) -> torch.Tensor:
        for layer, tensors in zip(cache.layers, layers, strict=True):
            layer.keys, layer.values = tensors
        return module(token, past_key_values=cache).logits

    return Case(module, request)


CASES: dict[str, Callable[[], Case]] = {
    "MiniLM, 128 tokens": _minilm,
    "SmolLM2, a step after 128 tokens": _decoding_step,
    "DistilGPT-2, 64 tokens": lambda: _tokens(
        transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=6)), 1, 64
    ),
    "ViT-S/16": lambda: _images("vit_small_patch16_224"),
    "ConvNeXt-T": lambda: _images("convnext_tiny"),
    "ResNet-18": lambda: _images("resnet18"),
    "ResNet-50": lambda: _images("resnet50"),
    "MobileNetV3": lambda: _images("mobilenetv3_large_100"),
    "MobileNetV2, 8 images": lambda: _images("mobilenetv2_100", 8),
    "EfficientNet-B0": lambda: _images("efficientnet_b0"),
}
TRAINING: dict[str, Callable[[], Case]] = {
    "MiniLM, 8 of 64 tokens": lambda: _minilm(8, 64),
    "ResNet-18, 16 images of 64 pixels": lambda: _images("resnet18", 16, 64),
}


def made(cases: dict[str, Callable[[], Case]], name: str) -> Case:
    torch.manual_seed(0)
    case = cases[name]()
    case.module.train(cases is TRAINING)
    return case
