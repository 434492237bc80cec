"""The LLVM emitter, and the parts of schedules that both targets share."""
