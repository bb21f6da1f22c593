"""The compiled CPU kernel. Importing its modules loads Numba, which readers never need."""
