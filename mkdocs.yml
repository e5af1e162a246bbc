site_name: Hames
site_description: A Python runtime for AI agents and LLM workflows
use_directory_urls: false

theme:
  font: false  # The site loads nothing from elsewhere.
  features: [content.code.copy, navigation.sections]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            extensions: [unpack_typeddict]  # It spells out the keywords that a TypedDict holds.
            filters: ["!^_", "!^(own_turn|own_tools|spec)$"]
            inherited_members: true
            merge_init_into_class: true
            separate_signature: true
            show_attribute_values: false
            show_bases: false
            show_docstring_parameters: false
            show_if_no_docstring: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

validation:
  anchors: warn
  omitted_files: warn
  unrecognized_links: warn

nav:
  - index.md
  - Guides:
      - tutorial.md
      - app.md
      - frameworks.md
      - front-ends.md
      - a2a.md
      - together.md
      - retrieval.md
      - evals.md
      - deployment.md
      - upgrading.md
      - examples.md
  - Programs:
      - guarantees.md
      - projects.md
      - python.md
      - workflows.md
      - templates.md
      - agents.md
      - workspace.md
      - code.md
      - untrusted.md
  - Models and tools:
      - models.md
      - local-models.md
      - media.md
      - tools.md
      - mcp.md
  - Interfaces:
      - reference.md
      - cli.md
      - server.md
      - webhooks.md
      - console.md
      - run-page.md
  - Operations:
      - observability.md
      - archive.md
      - offline.md
  - Inside:
      - architecture.md
      - benchmarks.md
