site_name: jaxrobust
site_description: Attack, harden and certify classifiers, in JAX
strict: true
use_directory_urls: false
watch: [jaxrobust, README.md]

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false # The site then makes no request to another host.
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]
  palette:
    primary: teal

extra_css: [wide.css]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - pymdownx.snippets:
      check_paths: true
  - toc:
      permalink: true
      toc_depth: 3

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_section_style: list
            filters: ["!^_", "^__call__$", "!^(candidates|check|evened|holds_at|maximise|perturb|propose)$"]
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_labels: false
            show_root_heading: true
            show_root_full_path: false
            show_signature_annotations: true
            show_source: false
            signature_crossrefs: true
            line_length: 80

nav:
  - Start here: index.md
  - Guides:
      - Your own model and data: models-and-data.md
      - PyTorch and the hub: pytorch.md
      - ONNX and scikit-learn: onnx.md
      - Tables: tables.md
      - Audit: audit.md
      - Proofs: proofs.md
      - Attacks: attacks.md
      - Pixels and patches: sparse.md
      - Models that draw noise: noise.md
      - Training: training.md
      - Recipes: recipes.md
      - Attacks by queries: blackbox.md
      - Probabilistic certificates: certificates.md
      - Command line: cli.md
      - Speed and scale: scale.md
      - From another library: migrating.md
  - Reference:
      - Audit and attack: reference/evaluation.md
      - Models and data: reference/models.md
      - Threats: reference/threats.md
      - jrb.attacks: reference/attacks.md
      - jrb.blackbox: reference/blackbox.md
      - jrb.certify: reference/certify.md
      - jrb.training, nets: reference/training.md
      - jrb.transforms: reference/transforms.md
      - jrb.losses, metrics, linear: reference/functions.md
      - Shapes: reference/shapes.md
      - Errors: reference/errors.md
  - Evidence:
      - Benchmarks: benchmarks.md
      - The MNIST study: study.md
