site_name: funcnets
theme: {name: readthedocs, navigation_depth: 3}
hooks: [docs/hooks.py]
exclude_docs: /hooks.py
use_directory_urls: false
validation: {omitted_files: warn, anchors: warn, unrecognized_links: warn}
markdown_extensions: [pymdownx.highlight, pymdownx.superfences, tables]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            filters: ["!^_", "^__(call|getitem)__$", "!^tree_(un)?flatten$"]
            extensions: [docs/hooks.py:Docstrings]
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_source: false
nav:
  - index.md
  - tutorial.md
  - Loops: [loops.md, stopping.md]
  - Models: [stacks.md, roll.md, banks.md, layers.md, state.md]
  - Training: [training.md, optimisers.md, checkpoints.md, devices.md, recipes.md, speed.md]
  - Other libraries: [pytorch.md, porting.md, flax.md, flax-idioms.md, flax-nnx.md]
  - Look up: [faq.md, api.md, problems.md, testing.md, benchmarks.md, architecture.md]
