"""A mixture of experts: the router, the experts' weights, and running them."""
