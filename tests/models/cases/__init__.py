"""All cases by name. Each imports its library only when it is built."""

from tests.models.cases import diffusion, images, language, plain, science

CASES = {case.name: case for family in (plain, images, language, diffusion, science) for case in family.CASES}
