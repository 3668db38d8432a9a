"""Mosaic GPU kernels generated from the operation table. Only `mosaic.py` imports Pallas."""
