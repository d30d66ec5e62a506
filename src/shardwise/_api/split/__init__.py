"""`shardwise.split`: a model whose inputs are split as they enter, and whose large tensors stay split.

The model keeps its class. `models` replaces its entry points, such as `forward`, by instance attributes, and takes them
off again. Each is an `_Entry` of `wrapper`, which splits the arguments and runs the method in the context of
`shardwise._split`. `copies` keeps copied and pickled models working. `parts` deals with direct calls of submodules, and
`whole_modules` with submodules that run on whole tensors. `generating` serves Transformers' `generate`, and `pipelines`
the pipelines of diffusers.
"""
