"""Lets MkDocs build pages that are written to be read in the repository.

The README becomes the home page. Any other file outside docs/ that a page links to becomes a page
under repository/, so the site is whole without the address of a repository. A line such as
`<!-- mpcl check --help -->` becomes what that command prints.
"""

import contextlib
import io
import os
import re
import sys
from pathlib import Path
from unittest import mock

from mkdocs.structure.files import File

ROOT = Path(__file__).resolve().parents[1]
DOCS = ROOT / "docs"
# Code comes first, so that what looks like a link inside it is passed over.
_LINK = re.compile(r"^```.*?^```$|`[^`\n]*`|\]\((?!\w+:)(?P<path>[^)#\s]+)", re.M | re.S)
_HELP = re.compile(r"^<!-- mpcl (\w+) --help -->$", re.M)
_IMAGES = (".png", ".svg")


def on_files(files, config):
    waiting = [ROOT / "README.md", *DOCS.rglob("*.md")]
    seen = set(waiting)
    while waiting:
        path = waiting.pop()
        if path.suffix in _IMAGES:
            files.append(File.generated(config, _place(path), abs_src_path=str(path)))
            continue
        text, targets = _relinked(path)
        if file := files.get_file_from_path(_place(path)):
            file.content_string = text
        else:
            files.append(File.generated(config, _place(path), content=text))
        # MkDocs itself reports a link that leads nowhere.
        new = {x for x in targets - seen if x.exists() and not x.is_relative_to(DOCS)}
        waiting += new
        seen |= new
    return files


def on_page_markdown(markdown, **_):
    return _HELP.sub(lambda match: f"```text\n{_help(match[1])}```", markdown)


def _place(path):
    """Where a file of the repository stands among the site's sources."""
    if path == ROOT / "README.md":
        return "index.md"
    if path.is_relative_to(DOCS):
        return path.relative_to(DOCS).as_posix()
    # MkDocs leaves out names that begin with a dot.
    name = "/".join(part.lstrip(".") for part in path.relative_to(ROOT).parts)
    return f"repository/{name}" + ("" if path.suffix in (".md", *_IMAGES) else ".md")


def _relinked(path):
    """A file's page, with links that hold in the site, and the files that they lead to."""
    if path.is_dir():
        names = sorted(x.name for x in path.iterdir() if not x.name.startswith((".", "__")))
        text = f"# `{path.relative_to(ROOT)}`\n\n"
        text += "".join(f"- [`{name}`]({path.name}/{name})\n" for name in names)
    elif path.suffix == ".md":
        text = path.read_text(encoding="utf-8")
    else:
        code = path.read_text(encoding="utf-8")
        return f"# `{path.relative_to(ROOT)}`\n\n````{path.suffix[1:]}\n{code}\n````\n", set()
    targets = set()

    def relink(match):
        if not match["path"]:
            return match[0]
        targets.add(target := Path(os.path.normpath(path.parent / match["path"])))
        return "](" + os.path.relpath(_place(target), Path(_place(path)).parent)

    return _LINK.sub(relink, text), targets


def _help(command):
    with (
        mock.patch.object(sys, "path", [str(ROOT), *sys.path]),
        mock.patch.dict(os.environ, COLUMNS="90"),
        contextlib.redirect_stdout(io.StringIO()) as text,
        contextlib.suppress(SystemExit),
    ):
        from mpcl.tools import cli

        cli.main([command, "--help"])
    if not text.getvalue().startswith("usage:"):
        raise RuntimeError(f"`mpcl {command} --help` printed no usage. Install the dev extra.")
    return text.getvalue()
