//! Placement of blocks and pages for Clearway's allocator.
