"""Reading and writing stored arrays, each rank its own piece."""
