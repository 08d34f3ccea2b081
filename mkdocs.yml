site_name: qat
exclude_docs: |
  *.py
  __pycache__/
theme:
  name: mkdocs
  highlightjs: false # which would load from another host
nav:
  - index.md
  - Jobs: [export.md, accuracy.md, performance.md, trainers.md, language-models.md, training.md]
  - Look up: [models.md, configuration.md, reference.md, figures.md, upgrading.md, architecture.md]
validation:
  omitted_files: warn
  anchors: warn
  unrecognized_links: warn
hooks: [docs/hooks.py]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            heading_level: 3
            filters: ["!^_"]
            docstring_options: {warn_missing_types: false, warn_unknown_params: false}
