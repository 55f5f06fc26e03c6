"""Owns computation: reads splits, runs the model, and exchanges gradients for weights."""
