site_name: tfrio
site_dir: build/site
strict: true
hooks: [docs/site.py]
exclude_docs: site.py
theme:
  name: readthedocs
  highlightjs: false
validation:
  anchors: warn
  omitted_files: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            show_root_heading: true
            show_source: false
            show_bases: false
            separate_signature: true
            merge_init_into_class: true
            members_order: source
            inherited_members: true
            filters: ["!^_"]
            docstring_options: {warnings: false}
nav:
  - index.md
  - Write:
      - writing.md
      - parallel.md
      - dask.md
      - splits.md
      - vocabularies.md
      - types.md
      - datasets.md
  - Read and train:
      - reading.md
      - training.md
      - frameworks.md
      - episodes.md
      - images.md
      - looking.md
  - recipes.md
  - Other tools:
      - command.md
      - csv.md
      - tensorflow.md
      - neighbours.md
      - storage.md
  - Reference:
      - internals.md
      - benchmarks.md
      - api.md
      - reference.md
      - changelog.md
  - Contribute:
      - architecture.md
      - campaigns.md
