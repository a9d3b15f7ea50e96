site_name: zoo
site_description: An Equinox model zoo with sharding-aware layers.
exclude_docs: tools/

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections, navigation.footer, search.highlight]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
extra_css: [style.css]

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - admonition
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: [docs/tools/reference.py]
            filters: ["!^_", "^__call__$"]
            inherited_members: true
            members_order: alphabetical
            merge_init_into_class: true
            docstring_section_style: list
            docstring_options: {warn_missing_types: false}
            separate_signature: true
            show_bases: false
            show_root_toc_entry: false
            show_source: false
            show_symbol_type_heading: true
            line_length: 88

nav:
  - Start here: index.md
  - tutorial.md
  - ideas.md
  - How to:
      - how-to/own-model.md
      - how-to/own-layer.md
      - how-to/shard-map.md
      - how-to/add-a-family.md
      - how-to/fine-tune.md
      - how-to/diffusion.md
      - how-to/accelerators.md
  - Topics:
      - sharding.md
      - inference.md
      - parallelism.md
      - composing.md
      - kernels.md
      - models.md
      - quantising.md
      - training.md
      - testing.md
      - planning.md
      - recipes.md
      - fine-tuning.md
      - data.md
      - checkpoints.md
      - hosts.md
      - performance.md
  - Reference:
      - zoo: reference/zoo.md
      - zoo.nn: reference/nn.md
      - zoo.models: reference/models.md
      - zoo.losses: reference/losses.md
      - zoo.lora: reference/lora.md
      - zoo.data: reference/data.md
      - zoo.testing: reference/testing.md
      - zoo.testing.strategies: reference/strategies.md
  - Contributors:
      - architecture.md
