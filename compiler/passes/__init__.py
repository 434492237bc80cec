"""From TF ops to fused loop nests with scalar bodies."""
