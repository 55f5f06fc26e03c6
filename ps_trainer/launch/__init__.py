"""Starts the processes of a job, on one host or many, and keeps them alive."""
