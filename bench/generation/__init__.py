"""Times `generate`: the cases, their models, what one process does, and the run that holds the processes."""
