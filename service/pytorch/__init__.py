"""The back end of `torch.compile`. PyTorch imports it through an entry point."""
