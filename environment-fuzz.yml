# Added to environment.yml for scripts/fuzz. libFuzzer comes only with clang.
name: volley
channels:
  - conda-forge
dependencies:
  - clangxx=22.1
  - compiler-rt=22.1 # libFuzzer and the sanitizers
  - llvm-tools=22.1 # names the lines of a stack trace
