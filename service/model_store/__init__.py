"""The durable store of models, in a folder or an S3 bucket. docs/model-store.md has its format."""
