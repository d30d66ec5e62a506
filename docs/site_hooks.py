"""Hooks for mkdocs that build the site from pages which are written to be read in the repository."""

import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

ROOT = Path(__file__).parents[1]
LANGUAGES = {".py": "python", ".sh": "sh"}
SECTION_WITH_DOCSTRINGS = re.compile(r"^## (?:(?!^## ).)*?<!-- docstrings: (?P<owner>[\w.]+) -->", re.M | re.S)
SIGNATURE = re.compile(r"`(?:\w+\.)?(?P<name>\w+)\([^`]*\)`")


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Add what lies outside `docs` as pages: the README as the front page, the changelog, and each example."""
    for name, page in {"README.md": "index.md", "CHANGELOG.md": "CHANGELOG.md"}.items():
        files.append(File.generated(config, page, content=(ROOT / name).read_text().replace("](docs/", "](")))
    for path in sorted(ROOT.glob("examples/**/*")):
        if path.suffix in LANGUAGES:
            page = f"# {path.name}\n\n```{LANGUAGES[path.suffix]}\n{path.read_text()}```\n"
            files.append(File.generated(config, f"{path.relative_to(ROOT)}.md", content=page))
    return files


def on_page_markdown(markdown: str, **_: object) -> str:
    """Point links to examples at their pages, and render docstrings where the API page asks for them."""
    markdown = re.sub(r"\]\(\.\./(examples/[\w/]+\.\w+)\)", r"](\1.md)", markdown)
    return SECTION_WITH_DOCSTRINGS.sub(with_docstrings, markdown)


def on_page_content(html: str, **_: object) -> str:
    """Keep each range of measurements, such as (1.09-1.15), on one line."""
    return re.sub(r"\(\d+\.\d+-\d+\.\d+\)", r'<span class="range">\g<0></span>', html)


def with_docstrings(section: re.Match[str]) -> str:
    """Follow a section with the docstring of each name that it lists, and replace the signatures by links to those."""
    owner, lines, directives = section["owner"], [], []
    for line in section[0].splitlines():
        if owner == "shardwise.integrations":  # each row starts with the name of a module
            module = re.match(r"\| `(\w+)` ", line)
            prefix, options = module and f"{owner}.{module[1]}", "members: false, show_root_full_path: true"
        else:
            prefix, options = line.startswith(("| `", "- `")) and owner, ""
        for signature in SIGNATURE.finditer(line) if prefix else ():
            path = f"{prefix}.{signature['name']}"
            line = line.replace(signature[0], f"[`{signature['name']}`](#{path})")
            directives.append(f"\n::: {path}\n    options: {{{options}}}")
        lines.append(line)
    return "\n".join(lines + directives) + "\n"
