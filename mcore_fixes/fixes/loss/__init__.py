"""Losses"""
