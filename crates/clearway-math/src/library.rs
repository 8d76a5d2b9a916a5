//! Loads a vendor library at run time, and finds its functions.
//!
//! A library is never unloaded: its threads and its handles outlive any value of ours.

use std::collections::HashMap;
use std::mem::ManuallyDrop;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use clearway::{Backend, Device};

use crate::{Error, Result};

/// Which of a pair of names applies. Wherever two are given, CUDA's comes first.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Vendor {
    Cuda,
    Hip,
}

impl Vendor {
    /// `None` for a host device.
    pub(crate) fn of(device: &Device) -> Option<Self> {
        match device.interop().backend() {
            Backend::Cuda => Some(Self::Cuda),
            Backend::Hip => Some(Self::Hip),
            _ => None,
        }
    }

    /// What only one vendor has, or both have alike, is given once.
    pub(crate) fn pick<T: Copy>(self, choices: &[T]) -> T {
        *choices.get(self as usize).unwrap_or(&choices[0])
    }
}

/// What is known of a library before it is loaded.
#[derive(Debug)]
pub(crate) struct Spec {
    /// The vendor's name for it, such as `cuBLAS`.
    pub(crate) name: &'static str,
    /// The files to try, newest first.
    pub(crate) files: &'static [&'static str],
    /// What to install, for the advice in errors.
    pub(crate) product: &'static str,
}

/// The files that stand in for libraries on one device, by [`Spec::name`].
#[derive(Default)]
struct Substitutes(Mutex<HashMap<String, PathBuf>>);

/// Has `device` load the library called `name`, such as `cuBLAS`, from `file`. It is for Clearway's own
/// tests, and not stable.
///
/// # Safety
/// The file has that library's interface, and loading it is sound.
pub unsafe fn use_library_file(device: &Device, name: &str, file: &Path) {
    let substitutes = device.interop().state(Substitutes::default);
    substitutes.0.lock().unwrap_or_else(PoisonError::into_inner).insert(name.to_owned(), file.to_owned());
}

/// A loaded library.
#[derive(Debug)]
pub(crate) struct Library {
    raw: ManuallyDrop<libloading::Library>,
    file: PathBuf,
    spec: &'static Spec,
}

/// A function of a library, with the name that errors give it.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Function<F> {
    pub(crate) name: &'static str,
    pub(crate) pointer: F,
}

impl Library {
    /// Loads the first of the spec's files that the loader accepts.
    pub(crate) fn load(device: &Device, spec: &'static Spec) -> Result<Self> {
        let substitutes = device.interop().state(Substitutes::default);
        let substitute = substitutes.0.lock().unwrap_or_else(PoisonError::into_inner).get(spec.name).cloned();
        let files =
            substitute.map_or_else(|| spec.files.iter().map(PathBuf::from).collect(), |file| vec![file]);
        let mut causes = Vec::new();
        for file in files {
            // SAFETY: a file of this name is trusted to be the vendor's library, and `use_library_file`'s
            // caller vouches for any other.
            match unsafe { libloading::Library::new(file.as_os_str()) } {
                Ok(raw) => return Ok(Self { raw: ManuallyDrop::new(raw), file, spec }),
                Err(error) => {
                    causes.push(std::error::Error::source(&error).unwrap_or(&error).to_string());
                }
            }
        }
        Err(Error::Unsupported(format!(
            "{} cannot load {} ({}). Install {}, or add its folder to LD_LIBRARY_PATH",
            device.name(),
            spec.name,
            causes.join("; "),
            spec.product
        )))
    }

    /// Finds a function in the library, or in one that it depends on.
    ///
    /// # Safety
    /// `F` is the type of a pointer to the function of that name.
    pub(crate) unsafe fn function<F: Copy>(&self, symbol: &'static str) -> Result<Function<F>> {
        // SAFETY: the caller vouches for the type, and the library is never unloaded.
        let pointer = *unsafe { self.raw.get::<F>(symbol) }.map_err(|_| {
            let (file, product) = (self.file.display(), self.spec.product);
            Error::Unsupported(format!("{file} has no {symbol}. Install {product}"))
        })?;
        Ok(Function { name: symbol.trim_end_matches("_v2"), pointer })
    }
}

/// A function's names, parameters and result, as Rust spells them.
#[cfg(all(test, feature = "header-check"))]
pub(crate) type Signature = (&'static [&'static str], &'static [&'static str], &'static str);

/// Declares functions that are needed together, and so are found together or not at all.
macro_rules! table {
    ($(#[$doc:meta])* $table:ident {
        $(fn $field:ident($($parameter:ty),*) -> $result:ty = $($symbol:ident)|+;)*
    }) => {
        $(#[$doc])*
        #[derive(Debug, Clone, Copy)]
        pub(crate) struct $table {
            $(pub(crate) $field: $crate::library::Function<unsafe extern "C" fn($($parameter),*) -> $result>,)*
        }

        impl $table {
            /// Finds every function, or names the first that is missing.
            ///
            /// # Safety
            /// The library is the one of that vendor that declares these functions.
            pub(crate) unsafe fn find(
                library: &$crate::library::Library,
                vendor: $crate::library::Vendor,
            ) -> $crate::Result<Self> {
                // SAFETY: in that library, each name has its signature.
                unsafe { Ok(Self { $($field: library.function(vendor.pick(&[$(stringify!($symbol)),+]))?,)* }) }
            }

            #[cfg(all(test, feature = "header-check"))]
            pub(crate) const SIGNATURES: &[$crate::library::Signature] =
                &[$((&[$(stringify!($symbol)),+], &[$(stringify!($parameter)),*], stringify!($result))),*];
        }
    };
}
pub(crate) use table;
