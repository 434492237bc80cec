"""NumPy's rules for arrays and numbers, over the ops: types, indexing and shared memory."""
