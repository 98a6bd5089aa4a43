"""One module for each framework. Only Paddle's is faked."""

__opmatrix_fake__ = True
