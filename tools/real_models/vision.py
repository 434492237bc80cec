"""Image models: convolutional networks and transformers."""

from tools.real_models.exporting import exported, normal

_BATCH = {0: "batch"}


def _images(side, batches=(1, 2)):
    return [{"images": normal(batch, 3, side, side)} for batch in batches]


def from_timm(name, path, *, traced=False):
    import timm

    model = timm.create_model(f"hf_hub:timm/{name}", pretrained=True)
    cases = _images(224) if traced else _images(224, (1, 2, 5))
    return exported(model, path, cases, _BATCH, "logits", traced=traced)


def from_transformers(name, path):
    import transformers

    model = transformers.AutoModel.from_pretrained(name)
    return exported(model, path, _images(224), _BATCH, "features")


def _seeded(model, path, cases, output):
    """Export a seeded model. Its batch norms get real statistics, to keep activations in range."""
    import torch

    torch.optim.swa_utils.update_bn([torch.from_numpy(cases[-1]["images"])], model)
    return exported(model, path, cases, _BATCH, output)


def regnet(path):
    """RegNetY at 1.6 GFLOPs, whose convolutions have groups of 24. Its weights are seeded."""
    import timm
    import torch

    torch.manual_seed(0)
    model = timm.create_model("regnety_016", zero_init_last=False)
    return _seeded(model, path, _images(224), "logits")


def unet(path):
    """Four levels from 32 channels, as is usual for medical images. Its weights are seeded."""
    import torch
    from torch import nn

    def block(given, made):
        halves = [
            (nn.Conv2d(channels, made, 3, padding=1, bias=False), nn.BatchNorm2d(made), nn.ReLU())
            for channels in (given, made)
        ]
        return nn.Sequential(*halves[0], *halves[1])

    class Level(nn.Module):
        def __init__(self, given, width, below):
            super().__init__()
            self.down, self.up = block(given, width), block(2 * width, width)
            inner = Level(width, 2 * width, below - 1) if below else block(width, 2 * width)
            enlarge = nn.ConvTranspose2d(2 * width, width, 2, stride=2)
            self.inner = nn.Sequential(nn.MaxPool2d(2), inner, enlarge)

        def forward(self, x):
            skipped = self.down(x)
            return self.up(torch.cat([self.inner(skipped), skipped], 1))

    torch.manual_seed(0)
    model = nn.Sequential(Level(3, 32, 3), nn.Conv2d(32, 1, 1), nn.Sigmoid())
    return _seeded(model, path, _images(256), "mask")
