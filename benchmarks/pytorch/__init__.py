"""The `torch.compile` back end beside eager PyTorch and Inductor."""
