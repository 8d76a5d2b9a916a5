# Sourced by the other scripts. Installs what they need, and enters the Python environment.
# That is kept outside the checkout, in $CLEARWAY_VENV, and is shared by all checkouts.

cd "$(dirname "${BASH_SOURCE[0]}")/.."
export CLEARWAY_VENV=${CLEARWAY_VENV:-${XDG_CACHE_HOME:-$HOME/.cache}/clearway/venv}
export PATH=$PATH:${CARGO_HOME:-$HOME/.cargo}/bin

if ! command -v cargo >/dev/null; then
    echo "Rust 1.95 or later is needed: install it with rustup" >&2
    exit 2
fi

source dev/features.sh

# Takes the names of Debian packages.
install_system_packages() {
    if ! command -v apt-get >/dev/null; then
        echo "these are needed, as Debian names them: $*. Install them" >&2
        exit 2
    fi
    local as_root
    as_root=$([ "$(id -u)" = 0 ] || echo sudo)
    $as_root apt-get update -q
    $as_root apt-get install -qy --no-install-recommends "$@"
}

if ! command -v g++ >/dev/null || ! python3 -c 'import ensurepip, venv' 2>/dev/null; then
    install_system_packages g++ python3 python3-venv
fi

# For clearway-collective's feature mpi, whose bindings are made with libclang.
install_mpi() {
    if ! command -v mpicc >/dev/null || ! command -v mpirun >/dev/null ||
        [[ -z ${LIBCLANG_PATH:-} && $(/sbin/ldconfig -p) != *libclang[-.][0-9s]* ]]; then
        install_system_packages libopenmpi-dev openmpi-bin libclang-dev
    fi
}

install_chromium() {
    command -v chromium >/dev/null || install_system_packages chromium fonts-dejavu-core
}

if ! cmp -s tests/python/requirements.txt "$CLEARWAY_VENV/requirements.txt"; then
    python3 -m venv "$CLEARWAY_VENV"
    "$CLEARWAY_VENV/bin/pip" install --quiet --no-compile --requirement tests/python/requirements.txt
    cp tests/python/requirements.txt "$CLEARWAY_VENV/requirements.txt"
fi
source "$CLEARWAY_VENV/bin/activate"
# Python compiles a module when it is first used. Unless it keeps the result, each import of PyTorch takes twice as long.
unset PYTHONDONTWRITEBYTECODE

# Takes Cargo's profile. The tests' build of the package keeps its assertions, and takes a fraction of the release's time to compile.
install_package() {
    export MATURIN_PEP517_ARGS="--profile ${1:-dev}"
    pip install --quiet --no-build-isolation --no-deps --force-reinstall .
}
