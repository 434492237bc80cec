"""Benchmarks of the service, through its HTTP API."""
