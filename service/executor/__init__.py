"""Plans a request, compiles it once, and runs it on a device. It knows nothing of models' files."""
