site_name: hyper_parallel
site_dir: build/site
strict: true
use_directory_urls: false # so that the site opens from the disk too
validation:
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
theme:
  name: readthedocs
  highlightjs: false
hooks: [scripts/site_files.py]
watch: [README.md, hyper_parallel]
markdown_extensions:
  - pymdownx.superfences
  - pymdownx.highlight: {noclasses: true}
  - toc: # the anchors that GitHub makes
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            allow_inspection: false # reads the source, and so needs no torch
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            docstring_section_style: list
            show_source: false
            show_bases: false
            show_overloads: false
            members_order: source
            merge_init_into_class: true
            filters: ["!^_"]
