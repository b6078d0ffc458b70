"""Attention and recompute"""
