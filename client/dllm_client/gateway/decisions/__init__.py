"""Questions about one input, answered with probabilities, in two APIs."""
