# The tools of scripts/lint. They have an environment of their own, so that a first build does not wait for them.
name: volley-lint
channels:
  - conda-forge
dependencies:
  - clang-tools=22.1
  - clang-22=22.1 # the compiler's own headers, for clang-tidy
  - jq=1
  - ruff=0.16
  - mypy=2.3
  - shellcheck=0.11
