# What the build needs, by Debian's and Ubuntu's names, and how to install it. Sourced by scripts.

build_packages=(
  g++ cmake make ninja-build
  libdnnl-dev libfmt-dev nlohmann-json3-dev libcli11-dev zlib1g-dev libzstd-dev libpcre2-dev
  libutf8proc-dev libopenmpi-dev openmpi-bin libgloo-dev
  libgtest-dev libgmock-dev libbenchmark-dev libdlpack-dev iproute2
)

fail() {
  echo "error: $*" >&2
  exit 1
}

# Installs those of the packages that are missing. Without apt it leaves that to the user, and
# CMake names whatever it cannot find.
install_packages() {
  if ! command -v apt-get >/dev/null || ! command -v dpkg-query >/dev/null; then
    echo "This is not Debian or Ubuntu, so nothing is installed. Needed, by their names: $*"
    return
  fi
  local package missing=() as_root=()
  for package in "$@"; do
    [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed* ]] ||
      missing+=("$package")
  done
  ((${#missing[@]} > 0)) || return 0

  echo "Installing: ${missing[*]}"
  if ((EUID != 0)); then
    command -v sudo >/dev/null || fail "as root, run: apt-get install ${missing[*]}"
    as_root=(sudo)
  fi
  local apt=("${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=120)
  # One unreachable repository need not stop the installation.
  "${apt[@]}" update || true
  "${apt[@]}" install -y --no-install-recommends "${missing[@]}" >/dev/null ||
    fail "could not install: ${missing[*]}"
}
