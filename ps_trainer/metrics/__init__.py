"""Metrics of scores against labels, in constant memory."""
