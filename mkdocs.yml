site_name: layerscope
site_description: A flight recorder for neural-network training.
strict: true
theme:
  name: readthedocs
  # Highlighting would load a script from another host.
  highlightjs: false
validation:
  omitted_files: warn
  anchors: warn
  unrecognized_links: warn
nav:
  - Start:
      - index.md
      - quickstart.md
      - concepts.md
  - Record:
      - recording.md
      - pytorch.md
      - keras.md
      - jax.md
      - distributed.md
      - stacks.md
      - trackers.md
      - storage.md
  - Analyse:
      - diagnosis.md
      - alerts.md
      - wiring.md
      - signals.md
      - spikes.md
      - dashboard.md
      - sweeps.md
      - reading.md
      - compare.md
      - files.md
      - profile.md
      - testing.md
      - agents.md
  - Reference:
      - api.md
      - cli.md
      - format.md
      - limits.md
      - benchmarks.md
      - switching.md
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_options: {warn_missing_types: false, warn_unknown_params: false}
            filters: ["!^_"]
            heading_level: 3
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
