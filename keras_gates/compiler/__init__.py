"""A compiler for one step of a recurrence. It imports no framework."""
