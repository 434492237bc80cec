"""The bodies of the Open Inference Protocol, which is served under /v2."""
