"""Seeing what ampjax did: `explain`, `check` and `compare`."""

from ampjax.report.check import CheckReport, check
from ampjax.report.compare import Timings, compare
from ampjax.report.explain import Report, explain

__all__ = ["CheckReport", "Report", "Timings", "check", "compare", "explain"]
