# Sourced by the other scripts. Cargo compiles a crate again for each set of features, and a choice of packages
# changes that set. So every script passes these arguments, and narrows a run by its targets and test names alone.
WORKSPACE=(--locked --workspace --features clearway-bench/mpi
    --features clearway-driver/header-check,clearway-math/header-check,clearway-collective/header-check
    --features clearway/cudarc,cudarc/cuda-12080,cudarc/dynamic-loading,cudarc/cublas,cudarc/nvrtc)
