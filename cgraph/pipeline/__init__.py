"""Trains a model that is split over actors."""

from cgraph.pipeline.stage import Stage
from cgraph.pipeline.training import Pipeline, build

__all__ = ["Pipeline", "Stage", "build"]
