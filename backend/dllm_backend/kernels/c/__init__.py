"""Float32 kernels in C, for everything on a CPU that lies between the matrix products.

In torch each is several operators, and together they take half as long as the products.
"""
