site_name: mf_scale
site_description: Learn to steer a large population from logged data
use_directory_urls: false # So that the site also opens from a folder.
hooks: [docs/hooks.py]
exclude_docs: |
  hooks.py
  __pycache__/
extra_css: [site.css]
watch: [README.md, CHANGELOG.md, mf_scale]

theme:
  name: material
  font: false # They would be fetched from Google.
  palette:
    primary: blue grey
    accent: blue
  features: [content.code.copy, navigation.sections, navigation.tabs, navigation.top]

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - admonition
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_options:
              returns_multiple_items: false
              returns_named_value: false
            docstring_section_style: list
            extensions: [docs/hooks.py]
            inherited_members: true
            line_length: 1000 # site.css wraps the signatures.
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_labels: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false

nav:
  - Home: index.md
  - Guide:
      - Steer a population:
          - guide/steer/tutorial.md
          - Worked example: guide/steer/example.md
          - guide/steer/tables.md
          - guide/steer/arrays.md
          - guide/steer/actions.md
          - guide/steer/evaluation.md
          - guide/steer/improving.md
          - guide/steer/deploying.md
          - guide/steer/simulators.md
      - Target individuals:
          - guide/target/control.md
          - guide/target/value.md
          - guide/target/over-time.md
          - guide/target/limits.md
      - Use the kernel engine:
          - guide/engine/ridge.md
          - guide/engine/populations.md
          - guide/engine/drift.md
      - Run large jobs:
          - guide/large/logs.md
          - guide/large/jobs.md
          - guide/large/gpu.md
  - API:
      - Overview: api.md
      - api/logs.md
      - api/models.md
      - api/evaluation.md
      - api/kernel-engine.md
      - api/simulators.md
      - api/errors-and-warnings.md
  - Reference:
      - reference/cli.md
      - reference/tables.md
      - reference/options.md
      - reference/warnings.md
      - reference/files.md
      - reference/costs.md
      - reference/method.md
  - Measurements:
      - reference/benchmarks.md
      - reference/claims.md
  - Project:
      - changelog.md
      - architecture.md
