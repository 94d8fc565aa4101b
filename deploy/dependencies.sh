# shellcheck shell=bash
# Sourced by the other scripts. Each function installs only what this machine lacks.

# Cargo is often installed but not yet on the PATH of a shell that does not log in.
PATH="$PATH:${CARGO_HOME:-$HOME/.cargo}/bin"

# The account that runs PostgreSQL for root cannot enter root's home.
if ((EUID == 0)); then
    TEST_PROGRAMS=/opt
else
    TEST_PROGRAMS=${XDG_CACHE_HOME:-$HOME/.cache}
fi
POSTGRES_18=$TEST_PROGRAMS/howdah-postgresql-18

has() {
    command -v "$1" >/dev/null
}

any_exists() {
    compgen -G "$1" >/dev/null
}

has_libclang() {
    [[ -n ${LIBCLANG_PATH:-} ]] || any_exists '/usr/lib/llvm-*/lib/libclang.so' || any_exists '/usr/lib*/libclang.so'
}

has_postgres() {
    has initdb || any_exists '/usr/lib/postgresql/1[5-8]/bin/initdb' || any_exists '/usr/pgsql-1[5-8]/bin/initdb'
}

# Everything goes to standard error, so that standard output is left to the cluster's URL.
install_packages() {
    (($#)) || return 0
    if ! has apt-get; then
        echo "error: install these with your package manager (the names are Debian's): $*"
        return 1
    fi
    local as_root=()
    if ((EUID != 0)); then
        if ! has sudo; then
            echo "error: there is no sudo; as root, run: apt-get install $*"
            return 1
        fi
        as_root=(sudo)
    fi
    echo "Installing $*"
    # One unreachable source fails the update, though the others may have all that is needed.
    "${as_root[@]}" apt-get update -qq || echo "warning: some package lists are out of date"
    "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
        apt-get install -qq --yes --no-install-recommends -o DPkg::Lock::Timeout=120 "$@"
} >&2

# Installs what building and running need, and the packages given.
install_dependencies() {
    if ! has cargo; then
        echo "error: cargo is missing; install Rust from https://rustup.rs" >&2
        return 1
    fi
    local missing=("$@")
    { has cc && has make; } || missing+=(build-essential)
    has_libclang || missing+=(libclang-dev)
    has_postgres || missing+=(postgresql)
    install_packages "${missing[@]}"
}

# Takes what they are for, a folder and the packages.
install_from_conda_forge() {
    if ! has micromamba; then
        echo "error: the tests need micromamba, to install $1" >&2
        return 1
    fi
    micromamba create --quiet --yes --prefix "$2" --channel conda-forge "${@:3}"
}

# The S3-compatible server for the tests of backups.
install_minio() {
    any_exists "$TEST_PROGRAMS/howdah-minio/bin/minio" && return
    install_from_conda_forge MinIO "$TEST_PROGRAMS/howdah-minio" minio-server
}

# Debian has one major version in each release, so this one comes from conda-forge.
install_postgres_18() {
    any_exists "$POSTGRES_18/conda-meta/postgis-*" && return
    install_from_conda_forge 'PostgreSQL 18' "$POSTGRES_18" 'postgresql=18' postgis
}

install_test_dependencies() {
    local missing=()
    has shellcheck || missing+=(shellcheck)
    install_dependencies "${missing[@]}"
    # The tests use the newest PostgreSQL that Debian has installed.
    local version
    version=$(find /usr/lib/postgresql -path '*/bin/initdb' 2>/dev/null | cut -d/ -f5 | sort -n | tail -1) || true
    missing=()
    if [[ -n $version ]]; then
        [[ -e /usr/share/postgresql/$version/extension/postgis.control ]] || missing+=("postgresql-$version-postgis-3")
        [[ -e /usr/share/postgresql/$version/extension/hll.control ]] || missing+=("postgresql-$version-hll")
    fi
    install_packages "${missing[@]}"
    cargo fmt --version >/dev/null 2>&1 || rustup component add rustfmt
    cargo clippy --version >/dev/null 2>&1 || rustup component add clippy
}
