"""What products and attention share on the tensor cores."""
