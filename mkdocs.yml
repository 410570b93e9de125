site_name: likelihax
site_description: Maximum likelihood on JAX, with a verdict on every fit
use_directory_urls: false # The pages then also open from a folder, though search needs a server.

extra_css: [site.css]
hooks: [docs/site_hooks.py]
exclude_docs: |
  *.py
  __pycache__/

theme:
  name: material
  font: false # The site fetches nothing from elsewhere.
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight, toc.follow]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: [docs/site_hooks.py:FenceExamples, docs/site_hooks.py:ShowConstructors]
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            show_if_no_docstring: true
            show_attribute_values: false
            separate_signature: true
            merge_init_into_class: true
            docstring_section_style: list
            docstring_options: { warn_missing_types: false }
            inherited_members: true
            # The methods of a model that are for users. Its others are hooks for the engine.
            members: [init, fit, predict, predict_proba, predict_log_proba, posterior, decode, sample, deviance,
              expectations, entropy]

nav:
  - Start here:
      - index.md
      - switching.md
  - Your own likelihood:
      - fitting.md
      - verdict.md
      - inference.md
      - latent.md
  - Formulas:
      - frames.md
      - regression.md
      - random.md
      - smooths.md
      - survival.md
      - errors.md
      - after.md
  - Classifiers:
      - models.md
      - comparing.md
      - hidden.md
  - Scale:
      - batches.md
      - scale.md
      - benchmarks.md
  - Reference:
      - reference.md
      - saving.md
      - limits.md
      - changelog.md
      - architecture.md
