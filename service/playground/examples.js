// Programs to start from, in the fields that state.js describes.

import { fills, listShape } from "./samples.js";

export const EXAMPLES = {
  Swish: { expr: "x * sigmoid(x)", "x.values": "-6..4" },
  "Damped wave": { expr: "exp(-0.1 * x * x) * cos(6 * x)", "x.values": "-6..6" },
  GELU: { expr: "0.5 * x * erfc(-x / sqrt(2.0))", dtype: "float16" },
  "Broadcast maximum": { op: "Maximum", dtype: "uint32", shape: "64x512", "y.shape": "512" },
  Softmax: { expr: "p = exp(x - max(x, axis=-1, keepdims=True))\np / sum(p, axis=-1, keepdims=True)", shape: "4x8", "x.values": "random" },
  "Layer norm": {
    expr: "d = x - mean(x, axis=-1, keepdims=True)\nv = mean(d * d, axis=-1, keepdims=True)\nd * rsqrt(v + 1e-5) * gain + bias",
    dtype: "float16",
    shape: "128",
    "x.shape": "16x128",
  },
  "Adam step": {
    expr: "m1 = 0.9 * m + 0.1 * g\nv1 = 0.999 * v + 0.001 * g * g\nw - rate * m1 / (sqrt(v1) + 1e-8), m1, v1",
    "v.values": "0..1",
    "rate.shape": "scalar",
    "rate.values": "0.001",
  },
  "Dense layer": { expr: "relu(x @ w + b)", "x.shape": "32x64", "w.shape": "64x16", "b.shape": "16" },
  "Heat equation": { expr: "def heat(x):\n    u = np.where(np.abs(x) < 1, 1.0, 0.0)\n    for step in range(200):\n        u[1:-1] += 0.4 * (u[2:] - 2 * u[1:-1] + u[:-2])\n    return np.where(np.abs(x) < 1, 1.0, 0.0), u", shape: "201" },
  Mandelbrot: { expr: "def mandelbrot(x, y):\n    c = x[None, :] + 1j * y[:, None]\n    z = np.zeros_like(c)\n    n = np.zeros(c.shape, np.int32)\n    for i in range(40):\n        inside = np.abs(z) < 2\n        z = np.where(inside, z * z + c, z)\n        n += inside\n    return n", "x.shape": "360", "x.values": "-2.2..0.8", "y.shape": "260", "y.values": "-1.1..1.1" },
  "Newton's iteration": { expr: "def cube_root(x):\n    y = np.ones_like(x)\n    steps = 0\n    while np.abs(y**3 - x).max() > 1e-4:\n        y -= (y**3 - x) / (3 * y * y)\n        steps += 1\n    return y, steps", shape: "200", "x.values": "0.1..27" },
  "Collatz steps": { expr: "def collatz(n):\n    steps = np.zeros_like(n)\n    for i in range(len(n)):\n        k = n[i]\n        while k > 1:\n            k = 3 * k + 1 if k % 2 else k // 2\n            steps[i] += 1\n    return steps", dtype: "int64", shape: "200", "n.values": "1..200" },
  "Random walk": { expr: "np.cumsum(steps - steps.mean())", shape: "1000", "steps.values": "random" },
  Distances: { expr: "d = p[:, None] - p[None, :]\nnp.sqrt((d * d).sum(axis=-1))", shape: "24x3", "p.values": "random" },
  Digamma: { op: "Digamma", "x.values": "0.2..8" },
};

const POOL = { shape: "1x4x4x1", "attr.ksize": "2", "attr.strides": "2", "attr.padding": "VALID" };
const BIAS = { shape: "4x8", "bias.shape": "8" };
const CONVOLUTION = { shape: "1x4x4x1", "filter.shape": "3x3x1x1", "attr.padding": "SAME" };
const PADDING = { "attr.paddings": "1, 1, 2, 2" };
const RANDOM = { shape: "2", "attr.shape": "4, 8" };
const SQUARE = { shape: "2x2", "input.values": "4, 1, 1, 3" };
const SLICE = { "attr.begin": "1, 0", "attr.end": "3, 4" };

const indices = (name, shape) => ({ [`${name}.dtype`]: "int32", [`${name}.shape`]: shape, [`${name}.values`]: "0..3" });
const SCATTER = { ...indices("indices", "2x1"), "updates.shape": "2x8" };

/** What an op needs before it compiles, where a dtype is not enough. */
const OP_FIELDS = {
  Cast: { "attr.to": "float16" },
  Reshape: { "attr.shape": "8, 4" },
  ExpandDims: { "attr.axis": "0" },
  Squeeze: { shape: "4x1x8" },
  BiasAdd: BIAS,
  BiasAddV1: BIAS,
  MatMul: { shape: "8x8" },
  BatchMatMulV2: { shape: "2x8x8" },
  Cholesky: SQUARE,
  LogMatrixDeterminant: SQUARE,
  MatrixDeterminant: SQUARE,
  MatrixTriangularSolve: { shape: "2x2", "matrix.values": "4, 0, 1, 3" },
  Einsum: { "attr.equation": "ij,kj->ik" },
  SearchSorted: { shape: "8" },
  MaskedAttention: { "bias.shape": "4x4" },
  Conv2D: CONVOLUTION,
  DepthwiseConv2dNative: CONVOLUTION,
  Conv2DBackpropInput: { ...CONVOLUTION, "attr.input_sizes": "1, 4, 4, 1" },
  Bitcast: { "attr.to": "uint8" },
  BroadcastTo: { "attr.shape": "2, 4, 8" },
  ExtractWindows: { "attr.window": "2, 2" },
  Fill: { shape: "scalar", "attr.dims": "4, 8" },
  Range: { "attr.limit": "10" },
  OneHot: { ...indices("indices", "4"), shape: "scalar", "on_value.values": "1", "off_value.values": "0", "attr.depth": "4" },
  Pad: PADDING,
  MirrorPad: PADDING,
  PadV2: { ...PADDING, "constant_values.shape": "scalar" },
  Split: { "attr.num_split": "2" },
  Tile: { "attr.multiples": "2, 1" },
  StridedSlice: SLICE,
  TensorStridedSliceUpdate: { ...SLICE, "value.shape": "2x4" },
  GatherV2: indices("indices", "2"),
  GatherNd: indices("indices", "2x2"),
  TakeAlongAxis: indices("indices", "4x2"),
  ...Object.fromEntries(["Add", "Max", "Min", "Mul", "Update"].map((kind) => [`TensorScatter${kind}`, SCATTER])),
  UnsortedSegmentSum: { ...indices("segment_ids", "4"), "attr.num_segments": "4" },
  StatelessRandomNormal: RANDOM,
  StatelessRandomUniform: RANDOM,
  AvgPool: POOL,
  MaxPool: POOL,
  MaxPoolGrad: { ...POOL, shape: "1x2x2x1", "orig_input.shape": "1x4x4x1" },
};

/**
 * What the op's empty fields mean. The shapes come from the "op", or from the lists of "values",
 * or from "both": a list then keeps the op's shape if it fills it, and otherwise gives its own.
 */
export function opDefaults(op, state, source = "both") {
  const defaults = { shape: op.elementwise ? "" : "4x8", ...OP_FIELDS[op.name] };
  if (op.inputs.indexOf("indices") > 0 && defaults["indices.values"]) {
    // The usual indices must lie within whatever shape the indexed input has been given.
    const [first] = op.inputs;
    const sizes = `${state[`${first}.shape`] || state.shape || listShape(state, first) || ""}`.match(/[1-9]\d*/g) ?? [];
    defaults["indices.values"] = `0..${Math.min(3, ...sizes.map((size) => size - 1))}`;
  }
  const isShape = (field) => field !== "attr.shape" && field.endsWith("shape");
  if (state.shape?.trim() || (source === "values" && op.inputs.some((name) => listShape(state, name)?.length))) {
    return Object.fromEntries(Object.entries(defaults).filter(([field]) => !isShape(field)));
  }
  for (const name of op.inputs) {
    const [list, usual] = [listShape(state, name), defaults[`${name}.shape`] ?? defaults.shape];
    const keepsUsual = !list || !usual || fills(list, usual.match(/\d+/g) ?? []) || (source === "op" && list.length < 2);
    if (!keepsUsual) defaults[`${name}.shape`] = list.join("x");
  }
  return defaults;
}
