"""From a request to a typed graph of TF ops."""
