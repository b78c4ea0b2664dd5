"""`precision="fp8"`: matrices that are cast in blocks, and the product that casts its own operands."""
