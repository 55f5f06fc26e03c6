"""What a job tells about itself: logs, its live state, status, metrics and the report."""
