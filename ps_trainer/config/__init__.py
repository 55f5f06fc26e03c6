"""YAML to validated, frozen settings."""

from ps_trainer.config.job import Config

__all__ = ["Config"]
