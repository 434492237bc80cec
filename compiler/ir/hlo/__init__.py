"""The nodes of `hlo`, the stage whose values are whole tensors, and what builds each."""
