"""What the interpreter raises. Both are test failures, which no product code may catch."""


class UnsupportedError(AssertionError):
    """The PTX holds something that the interpreter does not know, or that we must never ship."""


class KernelFault(AssertionError):
    """The kernel did something that is undefined on a GPU."""
