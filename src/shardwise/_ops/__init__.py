"""This package holds what shardwise knows about torch's ops, in one subpackage for each family.

An op gets a *rule*, which says how its dims relate, a *lowering*, which plans a program for one kind of call, or a
*decomposition*, which spells it in other ops. `_dispatch/registry.py` defines the three, and `docs/adding-an-op.md`
says how to choose. `rules` has the ways to write a rule, `pieces` the helpers for lowerings and decompositions, and
`fusing` compiles a formula into one kernel.

Importing the package imports every module in it, and so fills the registry. A new file needs no mention anywhere.
"""

from importlib import import_module
from pkgutil import walk_packages

from shardwise._dispatch.dispatch import intercept_ops

for _module in walk_packages(__path__, f"{__name__}."):
    import_module(_module.name)
intercept_ops()
