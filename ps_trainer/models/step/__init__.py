"""A model's forward and backward pass on one batch: through autograd, or by replaying a recording of that."""
