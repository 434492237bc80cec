"""Voices, as they are published. Their references are ONNX Runtime's."""

import numpy as np

from tools.real_models.exporting import by_onnxruntime, download

# "How could I know?" and "Hello world", as Kokoro's phonemes.
_PHONEMES = (
    [50, 157, 43, 135, 16, 53, 135, 46, 16, 43, 102, 16, 56, 156, 57, 135, 6],
    [50, 83, 54, 156, 57, 135, 16, 65, 156, 87, 158, 54, 46],
)


def piper(path):
    """A Piper voice. The first and the last of its `scales` set its noise, which is turned off."""
    download("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx", path)
    cases = [
        {
            "input": np.random.default_rng(lengths).integers(3, 100, (len(lengths), lengths[0])),
            "input_lengths": np.array(lengths),
            "scales": np.float32([0, slowness, 0]),
        }
        for lengths, slowness in (([83], 1), ([47], 1.3), ([30, 21], 1))
    ]
    return by_onnxruntime(path, cases)


def kokoro(path):
    """Kokoro, with a seeded style that is no published voice's."""
    download("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx", path)
    style = np.random.default_rng(0).standard_normal((1, 256), np.float32) / 10
    cases = [
        {"input_ids": np.array([[0, *ids, 0]]), "style": style, "speed": np.float32([1])}
        for ids in _PHONEMES
    ]
    return by_onnxruntime(path, cases)
