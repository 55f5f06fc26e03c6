"""What keeps tables bounded: who gets a key, and who loses one."""
