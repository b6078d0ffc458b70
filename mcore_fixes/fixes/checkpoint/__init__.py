"""Writing checkpoints"""
