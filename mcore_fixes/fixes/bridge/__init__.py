"""Converting with Megatron-Bridge"""
