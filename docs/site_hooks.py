"""Hooks for mkdocs that build the site from pages which are written to be read in the repository."""

import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

ROOT = Path(__file__).parents[1]
LANGUAGES = {".py": "python", ".sh": "sh"}
SECTION_WITH_DOCSTRINGS = re.compile(r"^## (?:(?!^## ).)*?<!-- docstrings(?:: ([\w.]+))? -->", re.M | re.S)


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


def with_docstrings(section: re.Match[str]) -> str:
    """Follow a section with the docstrings of the object that its comment names, or else of the names in its table."""
    text, owner = section[0], section[1]
    if owner == "shardwise.integrations":
        rows = re.findall(r"^\| `(\w+)` \| (.*)", text, re.M)
        paths = [f"{owner}.{module}.{name}" for module, row in rows for name in re.findall(r"`(\w+)\(", row)]
        return text + "".join(directive(path, "members: false, show_root_full_path: true") for path in paths)
    if owner:
        return text + directive(owner, "show_root_heading: false, show_root_toc_entry: false")
    cells = re.findall(r"^\| (`.*?) \|", text, re.M)
    return text + "".join(directive(f"shardwise.{name}") for cell in cells for name in re.findall(r"`(\w+)[(`]", cell))


def directive(path: str, options: str = "") -> str:
    return f"\n\n::: {path}\n    options: {{{options}}}\n"
