"""From a request to its plan: the stages that depend on shapes, down to `lhlo`."""
