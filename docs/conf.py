"""Settings for the site. From the repository's root: `sphinx-build --conf-dir docs . build/site`."""

import re
from pathlib import Path

import gemmsmith

project, release = "gemmsmith", gemmsmith.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
include_patterns = ["README.md", "CHANGELOG.md", "CONTRIBUTING.md", "docs/**.md"]
root_doc = "docs/index"
html_theme, html_title, html_show_copyright = "furo", f"gemmsmith {release}", False
html_theme_options = {"light_css_variables": {"code-font-size": "70%"}}  # so that long lines fit
myst_heading_anchors = 4
default_role = "literal"
autodoc_typehints = "none"
autodoc_default_options = {"members": True}


def add_menu(app, name, source):
    """Build the site's menu from the links in `index.md`, which then stays plain Markdown."""
    if name == root_doc:
        for section in source[0].split("\n## ")[1:]:
            pages = re.findall(r"\]\(([\w./-]+)\.md\)", section)
            entries = "\n".join([":hidden:", f":caption: {section.splitlines()[0]}", *dict.fromkeys(pages)])
            source[0] += f"\n```{{toctree}}\n{entries}\n```\n"


def add_tables(app, name, source):
    """Put the pages of measured figures under the performance page."""
    if name == "docs/performance" and any(Path(app.srcdir, name).glob("*.md")):
        source[0] += "\n```{toctree}\n:hidden:\n:glob:\nperformance/*\n```\n"


def add_front_page(app, error):
    Path(app.outdir, "index.html").write_text(f'<meta http-equiv="refresh" content="0; url={root_doc}.html">')


def setup(app):
    app.connect("source-read", add_menu)
    app.connect("source-read", add_tables)
    app.connect("build-finished", add_front_page)
