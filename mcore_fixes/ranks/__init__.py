"""Starting ranks, on this machine or beside those of a torchrun job. Knows no fix."""
