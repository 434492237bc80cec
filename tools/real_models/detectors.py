"""torchvision's detectors, with their resizing and post-processing. Their weights are seeded."""

import numpy as np

from tools.real_models.exporting import by_onnxruntime

# Seeded weights give low scores, so the thresholds are lowered until some boxes pass.
_SMALL = {"min_size": 256, "max_size": 320}
_DETECTORS = {
    "ssdlite": ("ssdlite320_mobilenet_v3_large", {}),
    "retinanet": ("retinanet_resnet50_fpn", {**_SMALL, "score_thresh": 0.0105}),
    "fcos": ("fcos_resnet50_fpn", {**_SMALL, "score_thresh": 0.07}),
    "faster-rcnn": ("fasterrcnn_mobilenet_v3_large_320_fpn", {"box_score_thresh": 0.014}),
}
NAMES = tuple(_DETECTORS)


def _picture(height, width):
    """An image of waves of colour."""
    rates = np.random.default_rng(height).uniform(-0.2, 0.2, (3, 9, 2))
    waves = np.sin(np.einsum("cwa,ayx->cwyx", rates, np.indices((height, width))))
    return (0.5 + waves.mean(1) / 2).astype(np.float32)


def detector(name, path):
    """Export a detector, whose outputs are `boxes`, `scores` and `labels`."""
    import torch
    import torchvision

    class Detections(torch.nn.Module):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            builder, options = _DETECTORS[name]
            self.model = torchvision.models.get_model(builder, weights_backbone=None, **options)

        def forward(self, image):
            (found,) = self.model([image])
            return found["boxes"], found["scores"], found["labels"]

    module = Detections().eval()
    images = [_picture(*size) for size in ((240, 300), (241, 300), (333, 200))]
    with torch.no_grad():
        # The batch norms get real statistics, so that activations neither vanish nor explode.
        for norm in (x for x in module.modules() if isinstance(x, torch.nn.BatchNorm2d)):
            norm.train().momentum = 1
        module.model([torch.from_numpy(_picture(240 + n, 300)) for n in range(8)])
        torch.onnx.export(
            module.eval(),
            (torch.from_numpy(images[0]),),
            path,
            dynamo=False,
            opset_version=17,
            input_names=["image"],
            output_names=["boxes", "scores", "labels"],
            dynamic_axes={"image": {1: "height", 2: "width"}},
        )
    return by_onnxruntime(path, [{"image": x} for x in images])
