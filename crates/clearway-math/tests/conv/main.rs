//! Convolutions, on the host and on the stand-in libraries.

mod arguments;
mod bounds;
mod resources;
mod results;
mod rig;
mod stored;
mod tuning;
