"""MkDocs hooks. The site has the repository's layout, so that every link works there as it does on a git host."""

import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

_OUTSIDE_DOCS = ("README.md", "CONTRIBUTING.md", "CHANGELOG.md", "example_bench/README.md")


def on_files(files: Files, config: MkDocsConfig) -> Files:
    docs = Path(config.docs_dir)
    own = [file for file in files if file.src_dir == config.docs_dir]
    for file in own:
        files.remove(file)
    for name in (*_OUTSIDE_DOCS, *(f"{docs.name}/{file.src_uri}" for file in own)):
        files.append(File(name, str(docs.parent), config.site_dir, config.use_directory_urls))
    return files


def on_page_markdown(markdown: str, **_: object) -> str:
    """A fence's second word is the name of the file that it shows."""
    return re.sub(r"(?m)^(```\w+) (\S+)$", r'\1 title="\2"', markdown)
