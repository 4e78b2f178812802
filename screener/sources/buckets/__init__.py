"""Buckets: S3, Google Cloud Storage, Azure and the Hub's."""
