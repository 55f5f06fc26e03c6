"""Online learning for click and ranking models, on parameter servers."""
