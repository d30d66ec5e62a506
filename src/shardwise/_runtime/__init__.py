"""The life of a job, from joining its ranks to their exit.

`start` has `shardwise.init` and the default mesh. It reads the launcher's variables with `launch`, and makes the
default process group with `joining`. `sync` makes a model equal on all ranks, `replicas` tells data-parallel replicas
apart, and `exits` sees to it that a rank which ends or forks leaves no process hanging.
"""
