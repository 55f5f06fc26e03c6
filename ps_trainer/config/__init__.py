"""Loads YAML into validated, frozen settings."""

from ps_trainer.config.job import Config
from ps_trainer.config.loading import load, parse_overrides

__all__ = ["Config", "load", "parse_overrides"]
