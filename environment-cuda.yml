# Added to environment.yml for a CUDA build. CUDA 13 cannot compile for Volta.
name: volley
channels:
  - conda-forge
dependencies:
  - cuda-version=12.9
  - cuda-nvcc
  - cuda-cudart-dev
  - cuda-cudart-static
  - cuda-cuobjdump
  - cuda-nvdisasm
  - nccl=2
