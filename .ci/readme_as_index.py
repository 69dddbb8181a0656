"""An MkDocs hook that makes the README the manual's first page."""

from pathlib import Path

from mkdocs.structure.files import File


def on_files(files, config):
    text = (Path(config.config_file_path).parent / "README.md").read_text()
    text = text.replace("](docs/", "](")
    files.append(File.generated(config, "index.md", content=text))
    return files
