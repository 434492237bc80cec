"""A monotonic clock for the modules that are written in LLVM's language."""

import time

# This defines the function `nanoseconds`.
CLOCK = """
declare i32 @clock_gettime(i32, ptr)

define internal i64 @nanoseconds() {
  %at = alloca {i64, i64}
  call i32 @clock_gettime(i32 MONOTONIC, ptr %at)
  %time = load {i64, i64}, ptr %at
  %seconds = extractvalue {i64, i64} %time, 0
  %rest = extractvalue {i64, i64} %time, 1
  %whole = mul i64 %seconds, 1000000000
  %now = add i64 %whole, %rest
  ret i64 %now
}
""".replace("MONOTONIC", str(time.CLOCK_MONOTONIC))
