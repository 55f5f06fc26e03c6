"""Scoring with published dumps, in any process, without the trainer."""
