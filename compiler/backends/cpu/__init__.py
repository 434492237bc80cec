"""Code for the CPU that this process runs on: explicit vectors, in tasks that threads share."""
