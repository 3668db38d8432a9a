"""Timing of candidates, and the cache of winners."""

from ampjax.tuning.search import Candidate, Choice, fastest
from ampjax.tuning.timer import compile_run, sample_like, time_runs

__all__ = ["Candidate", "Choice", "compile_run", "fastest", "sample_like", "time_runs"]
