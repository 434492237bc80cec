"""Running a function on stand-ins for its arrays, which record a line for each operation."""
