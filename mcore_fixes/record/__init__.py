"""Inside a job: sketches of its weights, gradients and updates, for `mcore-fixes check`.

The plugin loads `wrappers` only if MCORE_FIXES_RECORD is set. `files` needs no torch.
"""
