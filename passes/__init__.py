"""Owns time: which pass comes next, when its data is ready, and what is committed after it."""
