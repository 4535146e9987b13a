"""Reads images between their pixels: resizing, warping, and deformable convolutions."""
