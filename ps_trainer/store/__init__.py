"""What a job keeps in its output: the donefile, checkpoints and dumps."""
