"""A hook of mkdocs that lays the site out as the repository, so that links work in both."""

from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

PATTERNS = ("*.md", "docs/*", "examples/*.py", "tests/*/README.md")


def on_files(files: Files, config: MkDocsConfig) -> Files:
    root = Path(config.config_file_path).parent
    names = [path.relative_to(root) for pattern in PATTERNS for path in sorted(root.glob(pattern))]
    ours = [
        File(str(name), str(root), config.site_dir, config.use_directory_urls) for name in names
    ]
    return Files([*ours, *(file for file in files if file.src_dir != config.docs_dir)])
