"""Fuses a block of any library by what its `forward` computes.

`tracing` runs that `forward` on stand-ins and records a tape of its calls, `watching` notes what it reads for `guards`,
and `confirmation` checks the tape against the real `forward`. `fusing` makes a torch.fx graph of the tape, `partition`
rewrites what it can into branches, and `codegen` gives a function. `block` puts all that behind the block's `forward`.

`arguments` follows reads out of a call's arguments, `products` knows a linear layer by its call, `writes` makes calls
in place safe to move, and `reasons` words a refusal. `whole_functions` makes a step of a function that cannot be
traced, `barriers` keeps other calls from moving past it, and `convolutions` knows a depthwise one by its call.
`savings` and `constants` have the rewrites that need no kernel. `restarts` takes back, with `snapshots`, what a step
has set. `gradient_free` fuses what `gradient_paths` finds to need no gradient, `routers` keeps the roundings of scores,
and `batched_experts` runs a dense mixture sparsely.

`scores` recognises attention that is written out, and `attention` replaces it by an op on the `attention_inputs`.
`function_blocks` makes a block of a plain function: of transformers' `eager_attention`, and of a step's `helpers`.
"""
