#!/bin/sh
# Usage: need.sh DEBIAN_PACKAGE...
# Makes sure that the machine has what these packages provide. It looks for the tools themselves,
# so one that came from elsewhere will do, and root is needed only if something is missing.
set -eu

python=${PYTHON:-python3}

present() {
  case $1 in
    g++) command -v "${CXX:-c++}" ;;
    g++-aarch64-linux-gnu) command -v aarch64-linux-gnu-g++ ;;
    googletest) test -d /usr/src/googletest ;;
    libclang-rt-dev) ls "$(clang -print-runtime-dir)"/libclang_rt.fuzzer* ;;
    libgtest-dev) echo '#include <gtest/gtest.h>' | "${CXX:-c++}" -E -x c++ - ;;
    libomp-dev) ls "$(dirname "$(realpath "$(command -v clang-tidy)")")"/../lib/clang/*/include/omp.h ;;
    ninja-build) command -v ninja ;;
    python3) command -v "$python" ;;
    python3-dev) test -f "$("$python" -c 'import sysconfig as s; print(s.get_path("include"))')/Python.h" ;;
    python3-venv) "$python" -c 'import ensurepip' ;;
    qemu-user) command -v qemu-aarch64 && command -v qemu-x86_64 ;;
    *) command -v "$1" ;;
  esac
}

# make runs several of these at once, and a package that is being installed may seem present.
exec 9<"$0"
! command -v flock >/dev/null || flock 9

missing=
for package in "$@"; do
  present "$package" >/dev/null 2>&1 || missing="$missing $package"
done
[ -n "$missing" ] || exit 0

sudo=
[ "$(id -u)" -eq 0 ] || sudo=sudo
if ! command -v apt-get >/dev/null || ! command -v "${sudo:-true}" >/dev/null; then
  echo "Install these Debian packages, or your system's equivalents, and run make again:$missing" >&2
  exit 1
fi

echo "Installing Debian packages:$missing"
$sudo apt-get update -q
# shellcheck disable=SC2086 # a list of words
$sudo env DEBIAN_FRONTEND=noninteractive apt-get install -qy --no-install-recommends $missing
