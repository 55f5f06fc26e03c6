"""Files to batches; one module per format."""
