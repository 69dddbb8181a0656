"""An MkDocs hook that makes the README the manual's first page."""

import re
from pathlib import Path

from mkdocs.structure.files import File


def on_files(files, config):
    text = (Path(config.config_file_path).parent / "README.md").read_text()
    text = text.replace("](docs/", "](")
    # The site has no source files, so a link to an example leads to the table of them.
    text = re.sub(r"\]\(examples/\w+\.py\)", "](examples.md)", text)
    files.append(File.generated(config, "index.md", content=text))
    return files
