"""Metrics of scores against labels, in bounded memory."""
