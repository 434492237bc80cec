"""StableHLO and CHLO modules, as JAX, TensorFlow and our own `hlo` stage write them."""
