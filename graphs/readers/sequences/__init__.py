"""Readers of RNA, DNA and protein sequences."""
