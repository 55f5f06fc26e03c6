"""Tables beyond `embedding.memory_mb`, whose cold keys lie on a local disk."""
