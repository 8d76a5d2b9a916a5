//! Matrix products, on the host and on the stand-in libraries.

mod graphs;
mod handles;
mod results;
mod rig;
mod sizes;
mod tuning;
mod workspaces;
