//! One way to compute one pass.

use clearway_driver::loader::Vendor;

use super::shape::Problem;

/// One way to compute one pass of one convolution, in one element type, on one kind of device.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Algorithm {
    pub(super) problem: Problem,
    /// `None` for the host.
    pub(super) vendor: Option<Vendor>,
    /// What its library knows it by.
    pub(super) number: u64,
    name: String,
    workspace_bytes: u64,
    is_deterministic: bool,
}

impl Algorithm {
    pub(super) fn new(
        problem: &Problem,
        number: u64,
        name: impl Into<String>,
        workspace_bytes: u64,
        is_deterministic: bool,
    ) -> Self {
        Self { problem: *problem, vendor: None, number, name: name.into(), workspace_bytes, is_deterministic }
    }

    /// Its name, such as `im2col`, which no other algorithm of the same pass has.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// What it takes from the stream's [workspace](clearway::Stream::with_workspace).
    pub fn workspace_bytes(&self) -> u64 {
        self.workspace_bytes
    }

    /// Whether it gives the same bits on every run.
    pub fn is_deterministic(&self) -> bool {
        self.is_deterministic
    }
}
