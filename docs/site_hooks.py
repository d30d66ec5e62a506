"""For mkdocs: each example becomes a page, so that the manual's links to `../examples` work in the site too."""

import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

ROOT = Path(__file__).parents[1]
LANGUAGES = {".py": "python", ".sh": "sh"}


def on_files(files: Files, config: MkDocsConfig) -> Files:
    for path in sorted(ROOT.glob("examples/**/*")):
        if path.suffix in LANGUAGES:
            page = f"# {path.name}\n\n```{LANGUAGES[path.suffix]}\n{path.read_text()}```\n"
            files.append(File.generated(config, f"{path.relative_to(ROOT)}.md", content=page))
    return files


def on_page_markdown(markdown: str, **_: object) -> str:
    return re.sub(r"\]\(\.\./(examples/[\w/]+\.\w+)\)", r"](\1.md)", markdown)
