"""What a save needs of a table: which keys changed, and their rows as they were at one moment."""
