"""Speech recognisers."""

from tools.real_models.exporting import exported, normal


def whisper_encoder(path):
    """Whisper's encoder, which always takes 30 seconds of sound."""
    import transformers

    model = transformers.WhisperModel.from_pretrained("openai/whisper-tiny").encoder
    return exported(model, path, [{"features": normal(1, 80, 3000) / 2}], {0: "batch"}, "states")


def wav2vec2(path):
    import transformers

    model = transformers.Wav2Vec2ForCTC.from_pretrained("facebook/wav2vec2-base-960h")
    cases = [{"sound": normal(1, 3 * 16000)}, {"sound": normal(2, 9000)}]
    return exported(model, path, cases, {0: "batch", 1: "samples"}, "logits")
