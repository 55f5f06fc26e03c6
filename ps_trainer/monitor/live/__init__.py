"""What runs inside a job: its logs, the writer of its state file, and the exporters of metrics."""
