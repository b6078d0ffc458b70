"""Megatron-FSDP"""
