site_name: pneumetry
use_directory_urls: false
theme:
  name: readthedocs
  highlightjs: false # it would be fetched from another site

nav:
  - index.md
  - Use: [inputs.md, results.md, viewer.md, follow-up.md, cohorts.md, pacs.md, conformance.md]
  - Evidence: [methods.md, accuracy.md, model-card.md, speed.md]
  - Models: [training.md, data.md]
  - Code: [python.md, api.md, architecture.md]

validation:
  omitted_files: warn
  anchors: warn

markdown_extensions:
  - toc:
      # Anchors as GitHub makes them.
      slugify: !!python/object/apply:pymdownx.slugs.slugify { kwds: { case: lower } }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            extensions: [griffe_sphinx] # for the comments on fields
            filters:
              - "!^_"
              - "!^(from_data|scan_source|precomputed_slices|model_directories|ancestor_revisions|unedited)$"
              - "!^(warp|cropped_maps|result_directories|network|generator)$"
            heading_level: 3
            inherited_members: true
            members_order: source
            separate_signature: true
            show_bases: false
            show_if_no_docstring: true
            show_labels: false
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
            signature_crossrefs: true
