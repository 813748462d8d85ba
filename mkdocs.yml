site_name: jax_cwise
theme:
  name: material
  features: [content.code.copy]
markdown_extensions: [tables, pymdownx.superfences]
validation:
  anchors: warn
  omitted_files: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_source: false
            show_signature_annotations: true
            separate_signature: true
            heading_level: 3
nav:
  - index.md
  - install.md
  - choosing.md
  - Guides:
      - guides/scans.md
      - guides/libraries.md
      - guides/samplers.md
      - guides/optax.md
      - guides/nnx.md
      - guides/equinox.md
      - guides/training-loops.md
      - guides/several-gpus.md
      - guides/packing.md
      - guides/not-faster.md
      - guides/tensorflow.md
  - Reference:
      - reference.md
      - api.md
      - fuse.md
      - loops.md
      - cpu.md
      - leaves.md
      - sharding.md
      - performance.md
      - tables.md
      - performance-of-ops.md
  - Contributing:
      - architecture.md
      - inside-fuse.md
      - inside-loops.md
      - adding-an-op.md
      - testing.md
