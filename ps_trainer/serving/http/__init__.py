"""The server behind `ps-trainer serve`: one process loads dumps, and several others answer requests."""
