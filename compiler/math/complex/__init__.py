"""What machine ops and primitives mean for complex operands, with the special values of C99."""
