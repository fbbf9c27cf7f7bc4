# `mkdocs serve` shows the manual as a site, and `mkdocs build` writes it to site/.
site_name: Tidegate
site_description: The limits layer for multi-tenant APIs.
strict: true
use_directory_urls: false # So that a page keeps the path that it has in the repository.
hooks: [scripts/manual_site.py]
watch: [README.md]
not_in_nav: |
  /*/
  !/docs/

validation:
  nav:
    omitted_files: warn
  links:
    absolute_links: warn
    unrecognized_links: warn
    anchors: warn

theme:
  name: material
  font: false # Otherwise each page would load its fonts from another host.
  features: [content.code.copy, navigation.footer, search.highlight]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate

plugins:
  - search:
      # This splits `Gate.check` into two words, and keeps `retry_after_ms` as one.
      separator: '[\s\-.,:=()/`"]+'

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3
      # These anchors are the ones that a code host gives the plain Markdown.
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}
