//! The loader of vendor libraries, with this crate's errors.

#[cfg(all(test, feature = "header-check"))]
pub(crate) use clearway_vendor::Signature;
pub use clearway_vendor::use_library_file;
pub(crate) use clearway_vendor::{Function, Library, Spec, Vendor, table};

impl From<clearway_vendor::Missing> for crate::Error {
    fn from(missing: clearway_vendor::Missing) -> Self {
        Self::Unsupported(missing.to_string())
    }
}
