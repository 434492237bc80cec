"""Models: named, versioned programs with their weights, in memory or in a durable store."""
