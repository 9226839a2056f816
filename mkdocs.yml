# `make docs` builds the manual into build/site.
site_name: mpcl
site_dir: build/site
use_directory_urls: false # so that the site opens from the disk, without a server
theme:
  name: readthedocs
  highlightjs: false # it would be fetched from the internet

nav:
  - Home: index.md
  - The idea: idea.md
  - Frameworks:
      - PyTorch: pytorch.md
      - Megatron: megatron.md
      - NeMo: nemo.md
      - DeepSpeed: deepspeed.md
      - Hugging Face: hugging-face.md
      - Multimodal models: multimodal.md
      - Migration: migration.md
  - Using mpcl:
      - Losses: losses.md
      - Your own loss: own-loss.md
      - Time and memory: time-and-memory.md
      - Troubleshooting: troubleshooting.md
  - The reference trainer:
      - Training: training.md
      - Config: config.md
      - Data: data.md
      - Launching: launch.md
  - Reference:
      - Overview: reference/index.md
      - Losses: reference/losses.md
      - Parts for your own loss: reference/own-loss.md
      - The step: reference/step.md
      - Megatron: reference/megatron.md
      - NeMo: reference/nemo.md
      - DeepSpeed: reference/deepspeed.md
      - Hugging Face: reference/hugging-face.md
      - Drop-ins: reference/drop-ins.md
      - Dense definitions: reference/dense.md
      - Errors: reference/errors.md
      - Commands: reference/commands.md
  - The project:
      - Benchmarks: benchmarks.md
      - Tested layouts: layouts.md
      - Internals: internals.md
      - Changelog: repository/CHANGELOG.md

hooks: [docs/hooks.py]
exclude_docs: |
  hooks.py
  __pycache__/
not_in_nav: /repository/
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - admonition
  - pymdownx.highlight: { noclasses: true, pygments_style: default }
  - pymdownx.superfences

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            allow_inspection: false # it reads the source, so it needs none of the frameworks
            docstring_section_style: list
            members: false
            merge_init_into_class: true
            scoped_crossrefs: true
            separate_signature: true
            show_bases: false
            show_labels: false
            show_overloads: false
            show_root_heading: true
            show_source: false
