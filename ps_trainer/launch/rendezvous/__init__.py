"""Before any role starts: the ranks find each other, check that they fit together, and agree on a plan."""
