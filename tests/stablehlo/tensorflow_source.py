"""Writes a tf.function's StableHLO, inputs, variables and results. It runs where TensorFlow is."""

import sys
from pathlib import Path

import numpy as np
import tensorflow as tf

folder, random = Path(sys.argv[1]), np.random.default_rng(0)
kernel = tf.Variable(random.standard_normal((3, 3, 2, 4), np.float32) / 4)
dense = random.standard_normal((64, 10), np.float32) / 8


@tf.function(jit_compile=True)
def network(images, picks):
    with tf.GradientTape() as tape:
        y = tf.nn.conv2d(images, kernel, 1, "SAME")
        y, _, _ = tf.compat.v1.nn.fused_batch_norm(y, tf.ones(4), tf.zeros(4))
        y = tf.nn.avg_pool2d(tf.nn.max_pool2d(tf.nn.gelu(y), 2, 2, "VALID"), 2, 1, "SAME")
        logits = tf.reshape(y, (-1, 64)) @ dense
        loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(picks, logits))
    smooth = logits
    for _ in tf.range(12):
        smooth = (smooth + tf.roll(smooth, 1, 1)) / 2
    return (
        loss,
        tape.gradient(loss, kernel),
        tf.nn.softmax(smooth),
        tf.argmax(logits, 1),
        tf.math.top_k(logits, 3).indices,
        tf.cumsum(logits, 1, exclusive=True),
        tf.gather(logits, picks, batch_dims=1),
        tf.cond(loss > 0, lambda: tf.sort(logits), lambda: -logits),
        tf.random.stateless_uniform((7,), picks[:2]),
    )


inputs = random.standard_normal((3, 8, 8, 2), np.float32), np.int32([3, 0, 9])
(folder / "network.mlir").write_text(network.experimental_get_compiler_ir(*inputs)("stablehlo"))
np.savez(folder / "inputs.npz", *inputs)
np.savez(folder / "variables.npz", input2=kernel.numpy())
np.savez(folder / "results.npz", *network(*inputs))
