"""Unchanged modules from timm and transformers, with no op left to PyTorch."""

import pytest
import torch
import transformers

from tests.pytorch import modules
from tests.pytorch.comparing import assert_alike, compiled

each_way = pytest.mark.parametrize(("dynamic", "freeze"), [(False, False), (True, True)])


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


@each_way
def test_bert(dynamic, freeze):
    module = modules.bert()
    fast = compiled(module, dynamic, freeze=freeze)
    for at, sizes in enumerate([(2, 12), (3, 31), (5, 7)][: 3 if dynamic else 1]):
        inputs = modules.tokens(*sizes)
        with torch.compiler.set_stance("fail_on_recompile" if at else "default"):
            assert_alike(fast(**inputs), module(**inputs))


@pytest.mark.parametrize("dynamic", [None, True])
@pytest.mark.parametrize("is_static", [False, True], ids=["growing", "static"])
def test_llama_decodes_with_its_cache(dynamic, is_static):
    module, ids = modules.llama(), modules.tokens(2, 14)["input_ids"]

    def decoded(forward):
        cache = transformers.DynamicCache(config=module.config)
        if is_static:
            cache = transformers.StaticCache(config=module.config, max_cache_len=16)
        pieces = ids.split([9, 1, 1, 1, 1, 1], 1)
        logits = [forward(x.clone(), past_key_values=cache).logits for x in pieces]
        return logits, [(x.keys, x.values) for x in cache.layers]

    assert_alike(decoded(compiled(module, dynamic)), decoded(module))


def test_llama_generates_the_same_tokens():
    module, inputs = modules.llama(), modules.tokens(1, 6)
    want = module.generate(inputs["input_ids"], max_new_tokens=8, do_sample=False)
    module.forward = compiled(module.forward, fullgraph=False, freeze=True)
    assert torch.equal(
        module.generate(inputs["input_ids"], max_new_tokens=8, do_sample=False), want
    )


@each_way
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("vit_tiny_patch16_224", {"depth": 2, "img_size": 64, "dynamic_img_size": True}),
        ("resnet10t", {}),
        ("mobilenetv3_small_050", {}),
    ],
    ids=["vit", "resnet", "mobilenet"],
)
def test_an_image_model(name, options, dynamic, freeze):
    module = modules.vision(name, **options)
    fast = compiled(module, dynamic, freeze=freeze)
    for shape in [(2, 3, 64, 96), (4, 3, 112, 80)][: 2 if dynamic else 1]:
        images = torch.randn(shape)
        assert_alike(fast(images), module(images))


def test_a_channels_last_model_keeps_its_layout():
    module = modules.vision("resnet10t").to(memory_format=torch.channels_last)
    images = torch.randn(2, 3, 48, 48).to(memory_format=torch.channels_last)
    assert_alike(compiled(module.forward_features)(images), module.forward_features(images))


@pytest.mark.parametrize("norm_first", [False, True])
@pytest.mark.parametrize("masks", ["", "src_mask", "src_key_padding_mask", "both"])
def test_the_fast_path_of_pytorchs_own_transformer(norm_first, masks):
    options = {"batch_first": True, "norm_first": norm_first, "activation": "gelu"}
    layer, x = torch.nn.TransformerEncoderLayer(32, 4, 48, **options).eval(), torch.randn(5, 5, 32)
    given = {"src_mask": torch.ones(5, 5).bool().triu(1)}
    given["src_key_padding_mask"] = torch.arange(5) > torch.arange(5)[:, None].flip(0)
    given = {name: mask for name, mask in given.items() if masks in (name, "both")}
    assert_alike(compiled(layer)(x, **given), layer(x, **given))
    attention = layer.self_attn
    padding = given.get("src_key_padding_mask")
    assert_alike(compiled(attention)(x, x, x, padding), attention(x, x, x, padding))
