# shellcheck shell=bash
# Sourced by the scripts beside it: makes the toolchain environment and builds in it.
# Standard input and output belong to the program that runs afterwards, so nothing here touches them.
#
#   VOLLEY_CUDA=1|0                  build with or without CUDA; by default, with it where there are GPUs
#   VOLLEY_CUDA_ARCHITECTURES=LIST   such as "70 90", "75-virtual" or "release"; by default, the GPUs that are there
#   VOLLEY_WERROR=1|0                treat warnings as errors
#
# Each of these sticks to the build folder.

set -euo pipefail

root=$(CDPATH='' cd -P "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
build=$root/build
further_options=() # for CMake
cache=${XDG_CACHE_HOME:-$HOME/.cache}/volley

readonly RELEASE_ARCHITECTURES="70 75 80 86 89 90 120"
readonly ARCHITECTURES_WITHOUT_GPU="70 90"
readonly OLDEST_ARCHITECTURE=70
readonly LOCK_WAIT_SECONDS=3600
readonly KIB_PER_JOB=$((2 << 20))

say() { printf 'volley: %s\n' "$*" >&2; }

# fail STATUS MESSAGE
fail() {
  say "${@:2}"
  exit "$1"
}

digest() { sha256sum | cut -c1-24; }

# with_lock FILE COMMAND...: a subshell holds the lock, so it ends with the command and no later program inherits it.
with_lock() {
  mkdir -p "$(dirname "$1")"
  (
    if ! flock --nonblock 9; then
      flock --wait 2 9 || say "waiting for another process that holds $1"
      flock --wait "$LOCK_WAIT_SECONDS" 9 || fail 1 "$1 is still locked after $LOCK_WAIT_SECONDS s"
    fi
    "${@:2}"
  ) 9>"$1" </dev/null >&2
}

# Environments

package_manager() {
  local name
  # Where these are shell functions, only the variables lead to the programs.
  for name in micromamba mamba "${MAMBA_EXE:-}" conda "${CONDA_EXE:-}"; do
    type -P "$name" && return
  done
  fail 1 "the toolchain comes from conda-forge, which needs micromamba, mamba or conda, and none is on PATH." \
    "micromamba is one file and needs no root: https://mamba.readthedocs.io/en/latest/installation/micromamba-installation.html"
}

# packages_in FILE...: conda takes only one environment file, so the packages go on the command line.
packages_in() {
  (cd "$root" && sed --separate --quiet '/^dependencies:/,$ s/^ *- *\([^[:space:]#]*\).*/\1/p' "$@")
}

# create_environment PREFIX FILE...
create_environment() {
  local prefix=$1 manager packages quiet=--quiet
  [[ ! -e $prefix/.complete ]] || return 0
  manager=$(package_manager)
  mapfile -t packages < <(packages_in "${@:2}")
  say "installing ${*:2} into $prefix (once)"
  rm -rf "$prefix"
  # It takes minutes, so a terminal gets the manager's own progress.
  [[ ! -t 2 ]] || quiet=
  "$manager" create --yes $quiet --prefix "$prefix" --override-channels --channel conda-forge "${packages[@]}" ||
    fail 1 "$manager could not install ${*:2}"
  touch "$prefix/.complete"
}

# need_environment FILE...: sets $environment. It is named after its packages, so clones share it.
need_environment() {
  [[ $cache =~ ^/[^[:space:]]*$ ]] ||
    fail 2 "conda's compilers need an absolute path without spaces, not '$cache'; set XDG_CACHE_HOME to one"
  environment=$cache/environments/$(packages_in "$@" | digest)
  [[ -e $environment/.complete ]] || with_lock "$environment.lock" create_environment "$environment" "$@"
}

activate() {
  local script
  # Left by another toolchain, these would mix its headers and libraries into the build.
  unset CFLAGS CXXFLAGS CPPFLAGS LDFLAGS CPATH C_INCLUDE_PATH CPLUS_INCLUDE_PATH LIBRARY_PATH CMAKE_PREFIX_PATH \
    NVCC_PREPEND_FLAGS NVCC_APPEND_FLAGS CUDACXX CUDAHOSTCXX CUDAToolkit_ROOT CUDA_PATH
  export CONDA_PREFIX=$1 PATH=$1/bin:$PATH
  set +eu
  for script in "$1"/etc/conda/activate.d/*.sh; do
    # shellcheck source=/dev/null
    source "$script" </dev/null >/dev/null
  done
  set -eu
  # With paths relative to the clone, another clone reuses what this one compiled.
  export CCACHE_DIR=${CCACHE_DIR:-$cache/ccache} CCACHE_BASEDIR=$root CCACHE_NOHASHDIR=1
}

# Choices

remembered() { [[ ! -e $build/choices/$1 ]] || cat "$build/choices/$1"; }

remember() {
  [[ $(remembered "$1") != "$2" ]] || return 0
  mkdir -p "$build/choices"
  echo "$2" >"$build/choices/$1.$$"
  mv "$build/choices/$1.$$" "$build/choices/$1"
}

# switch NAME: the variable if it is set, or else its last value for this build folder.
switch() {
  case ${!1:-} in
    0 | 1) remember "$1" "${!1}" ;;
    '') ;;
    *) fail 2 "$1 must be 0 or 1, not '${!1}'" ;;
  esac
  remembered "$1"
}

architectures_of_gpus() {
  local code codes=()
  for code in $(timeout 60 nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null </dev/null |
    sed -n 's/^\([0-9]*\)\.\([0-9]\)$/\1\2/p' | sort -nu); do
    if ((code >= OLDEST_ARCHITECTURE)); then
      codes+=("$code")
    else
      say "not building for the sm_$code GPU: the oldest that works is sm_$OLDEST_ARCHITECTURE"
    fi
  done
  echo "${codes[*]}"
}

# "70,75-virtual" becomes "70-real;75-virtual".
cmake_architectures() {
  local code codes list=()
  read -ra codes <<<"${1//[,;]/ }"
  [[ ${codes[*]} != release ]] || read -ra codes <<<"$RELEASE_ARCHITECTURES"
  for code in "${codes[@]:-}"; do
    if [[ ! $code =~ ^([1-9][0-9]{1,2})(-real|-virtual)?$ ]] || ((BASH_REMATCH[1] < OLDEST_ARCHITECTURE)); then
      fail 2 "VOLLEY_CUDA_ARCHITECTURES must be 'release' or numbers from $OLDEST_ARCHITECTURE up, such as '70 90', not '$1'"
    fi
    list+=("${BASH_REMATCH[1]}${BASH_REMATCH[2]:--real}")
  done
  (IFS=';' && echo "${list[*]}")
}

# Sets $architectures, which is empty for a build without CUDA. Finding no GPU is not remembered: one may come.
choose_architectures() {
  local cuda wanted=${VOLLEY_CUDA_ARCHITECTURES:-}
  if [[ -n $wanted ]]; then
    wanted=$(cmake_architectures "$wanted")
    remember architectures "$wanted"
    remember VOLLEY_CUDA 1
  fi
  cuda=$(switch VOLLEY_CUDA)
  architectures=
  [[ $cuda != 0 ]] || return 0
  architectures=$(remembered architectures)
  [[ -z $architectures ]] || return 0
  wanted=$(architectures_of_gpus)
  if [[ -n $wanted ]]; then
    architectures=$(cmake_architectures "$wanted")
    remember architectures "$architectures"
  elif [[ $cuda == 1 ]]; then
    architectures=$(cmake_architectures "$ARCHITECTURES_WITHOUT_GPU")
  fi
}

# Sets $toolchain and $architectures, and activates the toolchain.
enter_toolchain() {
  choose_architectures
  need_environment environment.yml ${architectures:+environment-cuda.yml}
  toolchain=$environment
  activate "$toolchain"
}

# Building

# As many as there are cores and memory for.
job_count() {
  local cores kib limit jobs
  cores=$(nproc)
  kib=$(awk '/^MemAvailable:/ { print $2 }' /proc/meminfo)
  limit=$(cat /sys/fs/cgroup/memory.max 2>/dev/null || true)
  [[ ! $limit =~ ^[0-9]+$ ]] || kib=$((limit / 1024 < kib ? limit / 1024 : kib))
  jobs=$((kib / KIB_PER_JOB < cores ? kib / KIB_PER_JOB : cores))
  echo "${CMAKE_BUILD_PARALLEL_LEVEL:-$((jobs > 1 ? jobs : 1))}"
}

# CMake cannot change compilers in place, so any change of toolchain or choices starts it afresh.
configure() {
  local werror stamp=$build/choices/configured
  werror=$(switch VOLLEY_WERROR)
  local options=(-S "$root" -B "$build" -G Ninja "-DCMAKE_PREFIX_PATH=$toolchain" "-DVOLLEY_WERROR=${werror:-0}"
    -DCMAKE_MESSAGE_LOG_LEVEL=WARNING -DCMAKE_CXX_COMPILER_LAUNCHER=ccache "${further_options[@]}")
  if [[ -n $architectures ]]; then
    options+=(-DVOLLEY_CUDA=ON "-DCMAKE_CUDA_ARCHITECTURES=$architectures" "-DCMAKE_CUDA_COMPILER=$toolchain/bin/nvcc"
      -DCMAKE_CUDA_COMPILER_LAUNCHER=ccache)
  fi
  [[ ! -e $build/build.ninja || $(remembered configured) != "${options[*]}" ]] || return 0
  say "configuring $build for the CPU${architectures:+ and CUDA ($architectures)}"
  rm -f "$stamp"
  cmake --fresh "${options[@]}" || fail 1 "CMake could not configure $build"
  remember configured "${options[*]}"
}

configure_and_compile() {
  configure
  cd "$build"
  # Silent when there is nothing to do.
  ninja -j "$(job_count)" "$@" | sed --unbuffered '/Re-checking globbed directories/d; /^ninja: no work to do/d' ||
    fail 1 "the build failed"
}

# build_targets TARGET...
build_targets() { with_lock "$build/.lock" configure_and_compile "$@"; }
