"""While the job runs: each rank forks and watches its roles, and rank 0 decides on restarts."""
