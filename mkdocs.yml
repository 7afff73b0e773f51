# `mkdocs serve` shows the manual. Paths start at the repository's top; see bin/site_pages.py.
site_name: pytest-lemans
site_description: Benchmark coding agents with pytest.
site_dir: dist/site
hooks: [bin/site_pages.py]
watch: [README.md]
extra_css: [docs/site.css]

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default}
    - {media: "(prefers-color-scheme: dark)", scheme: slate}

plugins:
  - search:
      # So that `timeout` finds `agent.exec_timeout`.
      separator: '[\s\-_.=/]+'

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Home: README.md
  - Guides:
      - docs/guides/mine.md
      - docs/guides/agent.md
      - docs/guides/published.md
      - docs/guides/gate.md
  - Topics:
      - docs/running.md
      - docs/agents.md
      - docs/results.md
      - docs/statistics.md
      - docs/authoring.md
      - docs/bench-format.md
      - example_bench/README.md
      - docs/grading.md
      - docs/backends.md
      - docs/remote.md
      - docs/extensions.md
      - docs/harbor.md
      - docs/gem.md
      - docs/performance.md
  - Reference:
      - docs/reference/commands.md
      - docs/reference/settings.md
      - docs/reference/task-toml.md
      - docs/reference/agents.md
      - docs/reference/results.md
      - docs/reference/api.md
  - Project:
      - CONTRIBUTING.md
      - CHANGELOG.md
