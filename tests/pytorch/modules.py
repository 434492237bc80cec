"""Small modules from timm and transformers, with seeded weights."""

import torch
import transformers

_SIZES = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
_SIZES |= {"intermediate_size": 96, "vocab_size": 100}


def bert(**config):
    return transformers.BertModel(transformers.BertConfig(**_SIZES | config)).eval()


def llama():
    config = transformers.LlamaConfig(num_key_value_heads=2, **_SIZES)
    return transformers.LlamaForCausalLM(config).eval()


def vision(name, **options):
    """Its batch norms and layer scales are not the identities that they start as."""
    import timm  # It needs torchvision, which not every build of PyTorch has.

    module = timm.create_model(name, num_classes=10, **options)
    for key, tensor in module.state_dict().items():
        if tensor.is_floating_point() and tensor.ndim == 1:
            tensor.uniform_(*((0.5, 1.5) if key.endswith(("weight", "var")) else (-0.2, 0.2)))
    return module.eval()


def tokens(batch, length):
    mask = torch.ones(batch, length, dtype=torch.long)
    mask[-1, length - length // 3 :] = 0
    return {"input_ids": torch.randint(1, 100, (batch, length)), "attention_mask": mask}
