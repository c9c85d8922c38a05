"""A self-contained HTML report on one or more runs."""

from shardgraph.train.report.page import write_report

__all__ = ["write_report"]
