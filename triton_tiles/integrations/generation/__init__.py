"""transformers' `generate`, with each step of decoding replayed from a CUDA graph.

The prompt runs as ever. The step is the model's own `forward` on one token, with our cache and our attention, which
finds the cache through a table on the device. So a graph depends on the batch size, and on no length or cache.

    model        the mixin that takes over `_sample`, and the steps that a model keeps
    obstacles    what in a call or a model rules replaying out
    fingerprint  all that a step may have read from the model
    step         the step's buffers, its check and its capture, by `host_check` and `capture`
    attention    what the step's cache, masks and attention function are
    argmax       the step's greedy choice
    storage      one call's keys and values
    loop         choosing tokens and stopping
"""
