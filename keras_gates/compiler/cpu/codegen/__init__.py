"""From Python to machine code, through LLVM."""
