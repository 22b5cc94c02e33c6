"""A MkDocs hook that gives the site the repository's layout, so that one link serves both."""

from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

ROOT = Path(__file__).parent.parent
PAGES_AND_IMAGES = ("README.md", "CHANGELOG.md", "docs/*.md", "docs/images/*")
PLAIN_TEXT = ("LICENSE", "examples/**/*.py")  # which pages link to


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Keeps the theme's files, and replaces those of `docs/` by the ones listed above."""
    published = [file for file in files if file.src_dir != config.docs_dir]
    for pattern in (*PAGES_AND_IMAGES, *PLAIN_TEXT):
        for path in sorted(ROOT.glob(pattern)):
            name = path.relative_to(ROOT).as_posix()
            file = File(name, str(ROOT), config.site_dir, config.use_directory_urls)
            if pattern in PLAIN_TEXT:
                file.dest_uri += ".txt"  # which a browser shows, where it would download the other
            published.append(file)
    return Files(published)
