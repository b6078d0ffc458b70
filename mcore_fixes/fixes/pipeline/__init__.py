"""Pipelines"""
