site_name: jaxflash
site_description: Exact flash attention for JAX
site_dir: build/site
use_directory_urls: false  # so that it can be read from the disk, with no server
hooks: [docs/site_files.py]
watch: [README.md, CHANGELOG.md, jaxflash]

strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Home: README.md
  - Guide:
      - docs/install.md
      - docs/masks.md
      - docs/layers.md
      - docs/recipes.md
      - docs/migrating.md
      - docs/transformations.md
      - docs/inference.md
      - docs/ring.md
      - docs/examples.md
  - Reference:
      - docs/api.md
      - docs/performance.md
      - CHANGELOG.md
  - Internals:
      - docs/design.md
      - docs/cpu.md
      - docs/native-interface.md

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections, toc.follow]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            allow_inspection: false  # It reads the source, and needs neither JAX nor a build.
            docstring_style: google
            heading_level: 3
            separate_signature: true
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
