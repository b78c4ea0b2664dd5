"""The two GEMM kernels, and the parts that they are assembled from."""
