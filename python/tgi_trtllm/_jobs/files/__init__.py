"""Rows in JSONL, CSV and Parquet files, one at a time."""
