//! The caching allocator.
//!
//! Each stream allocates from its own [`Cache`], and a hit or a free takes that lock alone. What a device's caches
//! share is in its store, whose lock comes first. No driver call is made under either: a miss claims what it needs
//! under the locks, calls the driver without them, and commits.
//!
//! | To see | Read |
//! |---|---|
//! | A hit and a free | `cache.rs` |
//! | The order of supply | `miss.rs` |
//! | Where a page can be | `pages/mod.rs` |
//! | Mapped pages, and segments | `backing/` |
//! | Every threshold | `policy.rs` |
//!
//! **This crate is internal.** Any release may change any of its items. Use `clearway`.

mod allocator;
mod backing;
mod cache;
mod caches;
mod checkpoint;
mod directory;
mod error;
mod fences;
mod miss;
mod observe;
mod pages;
mod pending;
mod policy;
mod pool;
mod reaper;
mod request;
mod reuse;
#[cfg(target_os = "linux")]
mod share;
mod shortage;
mod spares;
mod steal;
mod store;
mod trim;
mod wait;
mod workspace;

pub use allocator::{Allocator, Config};
pub use backing::Mode;
pub use cache::Cache;
pub use checkpoint::Checkpoint;
pub use directory::Directory;
pub use error::{Bytes, Error, OutOfMemory, Result};
pub use observe::{
    Action, Block, BlockState, Budget, BySize, Category, Label, Notice, Observer, PageChange, Scope, Segment,
    Stat, Stats,
};
pub use pool::{Pool, PoolKind, PoolLabel, PoolSource};
pub use reaper::BackgroundCall;
pub use request::{Class, Role};
#[cfg(target_os = "linux")]
pub use share::Import;
pub use trim::{Trim, TrimWait, Trimmed};
pub use workspace::{Scratch, Workspace};
