"""What a model learns from: each loss as its derivative by what the model gives."""
