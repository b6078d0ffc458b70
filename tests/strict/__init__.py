"""A stand-in for CUDA that keeps host and device apart, and the rules that our code obeys."""
