"""Verifies a release on a GPU. docs/gpu-check.md describes it."""
