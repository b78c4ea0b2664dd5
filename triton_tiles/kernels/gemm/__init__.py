"""Matrix multiply: the parts, and the two kernels that are assembled from them."""
