site_name: Feedline
site_description: Lightning DataModules that read research data in place, fast, and resume exactly.
use_directory_urls: false  # so that site/index.html works without a server
exclude_docs: "*.py"

nav:
  - index.md
  - Getting started:
      - tutorial.md
      - recipes.md
      - coming-from.md
      - concepts.md
      - Changelog: changelog.md
  - Data:
      - datamodules.md
      - records.md
      - images.md
      - image-sources.md
      - detection.md
      - video.md
      - augmentation.md
      - sequences.md
      - speech-corpora.md
      - text.md
      - trajectories.md
      - robot-formats.md
      - policies.md
      - episodes.md
      - point-clouds.md
      - voxels.md
      - scenes.md
      - urls.md
      - storage.md
  - Training:
      - workers.md
      - sampling.md
      - combining.md
      - callbacks.md
      - replay.md
      - resume.md
      - checkpoints.md
      - clusters.md
      - gpu.md
      - cli.md
      - predicting.md
      - serving.md
      - examples.md
  - Trust:
      - trust.md
      - differences.md
      - benchmarks.md
  - Reference:
      - reference/datamodules.md
      - reference/callbacks.md
      - reference/batches.md
      - reference/extending.md
  - Formats and rules:
      - reference/sources.md
      - reference/images.md
      - reference/detection.md
      - reference/video.md
      - reference/speech.md
      - reference/text.md
      - reference/robots.md
      - reference/shapes.md
      - reference/storage.md
      - reference/training.md
      - reference/commands.md
      - reference/faults.md
  - Extending:
      - extending.md
      - development.md

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections, navigation.footer]
  palette: {primary: blue grey}

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.snippets: {base_path: !relative $config_dir, check_paths: true}
  - pymdownx.superfences
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_options: {warn_unknown_params: false}
            docstring_section_style: list
            extensions: [docs/group_arguments.py]
            filters: ["!^_"]
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_root_full_path: false
            show_root_heading: true
            show_source: false

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
