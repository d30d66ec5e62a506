"""All architectures of the sweep, and the tenth of them that is held out."""

from tests.models.zoo import from_diffusers, from_timm, from_transformers

ARCHITECTURES = {
    architecture.name: architecture
    for library in (from_transformers, from_diffusers, from_timm)
    for architecture in library.ARCHITECTURES
}
HELD_OUT = frozenset(sorted(ARCHITECTURES)[3::10])
"""No change to shardwise is made by looking at these, so they show how it fares on models that it has not met."""
ARCHITECTURES |= {architecture.name: architecture for architecture in from_transformers.HYBRIDS}
