# The tools of scripts/package.
name: volley-package
channels:
  - conda-forge
dependencies:
  - jq=1
  - patchelf=0.17
  - xz=5
