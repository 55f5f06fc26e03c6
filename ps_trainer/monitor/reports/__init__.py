"""What reads the output of a job, running or not: `status` and the HTML report."""
