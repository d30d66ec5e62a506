site_name: shardwise
site_dir: build/site
use_directory_urls: false # so that the pages also open without a server
strict: true
theme: { name: readthedocs, highlightjs: false, navigation_depth: 2 }
extra_css: [site.css]
hooks: [docs/site_hooks.py]
exclude_docs: "*.py"
not_in_nav: examples/
validation: { omitted_files: warn, unrecognized_links: warn, anchors: warn }
markdown_extensions: [pymdownx.highlight, pymdownx.superfences]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            show_root_heading: true
            show_root_full_path: false
            heading_level: 3
            filters: ["!^_", "!^batch_sampler$"]
            show_source: false
            show_bases: false
            merge_init_into_class: true
            separate_signature: true
            line_length: 100
            docstring_section_style: list
            docstring_options: { warn_unknown_params: false, warn_missing_types: false }
nav:
  - Overview: index.md
  - Start:
      - tutorial.md
      - How split works: scaling.md
      - recipes.md
      - moving.md
  - Guides:
      - loading.md
      - arrays.md
      - launching.md
      - trainers.md
      - pytorch.md
      - compiling.md
      - inference.md
      - attention.md
      - graphs.md
      - kernels.md
      - troubleshooting.md
      - Inspecting: inspecting.md
  - Reference:
      - api.md
      - behaviour.md
      - layers.md
      - operators.md
      - models.md
      - benchmarks.md
      - devices.md
      - versions.md
      - CHANGELOG.md
  - Contributing:
      - architecture.md
      - adding-an-op.md
