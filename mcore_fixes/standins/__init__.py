"""CUDA, NCCL's extra operations, and Transformer Engine's and apex's kernels, on the CPU.

`import mcore_fixes` never loads these. They are for `verify`, the tests and the tools.
"""
