"""How communication appears in a compiled graph: a few custom ops, which plan their messages at run time."""
