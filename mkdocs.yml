site_name: lbfgs_jax
site_description: L-BFGS and its quasi-Newton family, native to JAX
theme:
  name: readthedocs
  # The theme would load highlight.js from another host. Pygments highlights at build time instead.
  highlightjs: false
  navigation_depth: 3
exclude_docs: |
  *.py
  __pycache__/
extra_css:
  - style.css
markdown_extensions:
  - toc: { permalink: true }
  - pymdownx.highlight: { noclasses: true, pygments_style: default }
  - pymdownx.superfences
validation:
  omitted_files: warn
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_options:
              returns_multiple_items: false
              returns_named_value: false
              warn_missing_types: false
              warn_unknown_params: false
            docstring_section_style: list
            extensions: [docs/docstring_extension.py]
            filters: ["!^_"]
            heading_level: 3
            line_length: 1000 # Keep a signature on one line, which style.css wraps.
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false
nav:
  - Getting started: index.md
  - Solving:
      - Choosing a method: methods.md
      - Stopping and statuses: stopping.md
      - Bounds and L1 penalties: constraints.md
      - Equalities and inequalities: general_constraints.md
      - Monitoring a solve: watching.md
      - Your own loop, and resuming: stepping.md
      - Recipes: recipes.md
  - Using a solution:
      - Derivatives: derivatives.md
      - Error bars: error_bars.md
  - Scaling up:
      - Many problems at once: batches.md
      - Sharding and accelerators: devices.md
  - With other libraries:
      - optax: optax.md
      - Mini-batches: online.md
      - Flax and Equinox: models.md
      - SciPy: scipy.md
      - Migration: migrating.md
  - Reference:
      - API: api.md
      - Benchmarks: benchmarks.md
      - Architecture: architecture.md
