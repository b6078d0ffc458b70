"""Tensor parallelism"""
