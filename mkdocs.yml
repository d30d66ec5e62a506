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
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            merge_init_into_class: true
            separate_signature: true
            line_length: 100
            docstring_section_style: list
            docstring_options: { warn_unknown_params: false, warn_missing_types: false }
nav:
  - index.md
  - Guides:
      - tutorial.md
      - One line: scaling.md
      - loading.md
      - arrays.md
      - trainers.md
      - inference.md
      - Long sequences: attention.md
      - graphs.md
      - kernels.md
      - launching.md
      - pytorch.md
      - compiling.md
      - recipes.md
      - troubleshooting.md
      - inspecting.md
      - adding-an-op.md
      - moving.md
  - Concepts:
      - concepts.md
      - layers.md
      - behaviour.md
  - Reference:
      - reference.md
      - api.md
      - data.md
      - operators.md
      - models.md
      - devices.md
      - versions.md
      - benchmarks.md
      - architecture.md
