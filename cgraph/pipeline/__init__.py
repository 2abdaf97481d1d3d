"""Trains a model that is split over actors, with a GPipe or 1F1B schedule."""

from cgraph.pipeline.graph import Pipeline, build
from cgraph.pipeline.stage import Stage

__all__ = ["Pipeline", "Stage", "build"]
