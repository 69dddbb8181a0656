site_name: envtools
use_directory_urls: false # so that site/index.html works without a server
theme:
  name: readthedocs
  highlightjs: false
extra_css: [style.css]
hooks: [.ci/readme_as_index.py]
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
markdown_extensions: [fenced_code, tables]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            heading_level: 2
            group_by_category: false
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false
            filters: ["!^_", "^__(call|getitem|len)__$"]
nav:
  - Start: [index.md, installing.md, tutorial.md, chunks.md]
  - Guides:
      - recording.md
      - environments.md
      - returns.md
      - replay.md
      - batching.md
      - recurrent.md
      - recipes.md
      - parallel.md
      - sb3.md
      - testing.md
  - Examples: examples.md
  - Reference: [reference.md, simulators.md, limits.md, alternatives.md, benchmarks.md]
  - For contributors: [architecture.md, replay-format.md, dataset-format.md]
