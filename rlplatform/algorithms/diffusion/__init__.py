"""Procedure planning by projected diffusion: PDPP and ActionDiffusion."""
