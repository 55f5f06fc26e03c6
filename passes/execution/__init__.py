"""Has the workers train or score splits, and gathers what became of the rows."""
