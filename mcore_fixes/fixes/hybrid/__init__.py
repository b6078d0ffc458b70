"""Mamba and GatedDeltaNet layers"""
