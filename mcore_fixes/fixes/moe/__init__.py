"""Mixture of experts"""
