"""Inside a job: sketches of its blocks, weights, gradients and updates, for `mcore-fixes check`.

The plugin loads `wrappers` only if MCORE_FIXES_RECORD is set. `files` needs no torch.

An observer returns named entries, which `step` writes into the rank's file. `parameters` observes
the weights, gradients and updates, `blocks` the activations, and `forwards` the batch and the loss.
"""
