//! Reads and replays PyTorch memory snapshots.
