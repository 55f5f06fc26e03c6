"""The server's half of each strategy: when a push is applied, and when a pull is answered."""
