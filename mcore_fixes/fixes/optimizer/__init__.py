"""Optimizers: the gradient norm, and resuming"""
