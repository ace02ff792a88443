"""The processes of a tensor-parallel worker. Rank 0 serves, and the others repeat its calls."""
