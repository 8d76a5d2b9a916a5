//! Loads a vendor library at run time, and finds its functions.
//!
//! A library is never unloaded: its threads and its handles outlive any value of ours.

#[cfg(feature = "header-check")]
pub mod headers;

use std::mem::ManuallyDrop;
use std::path::{Path, PathBuf};

/// A library or one of its functions was not found.
#[derive(Debug, Clone, thiserror::Error)]
#[error("{message}")]
pub struct Missing {
    /// The function, or else the library.
    pub name: &'static str,
    /// It says what to install.
    pub message: String,
}

/// Which of a pair of names applies. Wherever two are given, CUDA's comes first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Vendor {
    /// NVIDIA.
    Cuda,
    /// AMD.
    Hip,
}

impl Vendor {
    /// What only one vendor has, or both have alike, is given once.
    pub fn pick<T: Copy>(self, choices: &[T]) -> T {
        *choices.get(self as usize).unwrap_or(&choices[0])
    }
}

/// What is known of a library before it is loaded.
#[derive(Debug)]
pub struct Spec {
    /// The vendor's name for it, such as `cuBLAS`.
    pub name: &'static str,
    /// The files to try, newest first.
    pub files: &'static [&'static str],
    /// What to install, for the advice in errors.
    pub product: &'static str,
}

/// A loaded library.
#[derive(Debug)]
pub struct Library {
    raw: ManuallyDrop<libloading::Library>,
    file: PathBuf,
    /// What to install, for the advice in errors.
    product: &'static str,
}

/// A function of a library, with the name that errors give it.
#[derive(Debug, Clone, Copy)]
pub struct Function<F> {
    /// Its symbol, without a version.
    pub name: &'static str,
    /// What to call.
    pub pointer: F,
}

impl Library {
    /// Takes the first of the files that the process has already, since another release would bring a second copy
    /// of the vendor's runtime. With none, it loads the first that the loader accepts, or else gives all its reasons.
    ///
    /// # Safety
    /// Loading each of the files is sound.
    pub unsafe fn open(files: &[&Path], product: &'static str) -> Result<Self, String> {
        let (mut files, mut causes) = (files.to_vec(), Vec::new());
        files.sort_by_cached_key(|file| !is_loaded(file));
        for file in files {
            // SAFETY: as the caller says.
            match unsafe { libloading::Library::new(file.as_os_str()) } {
                Ok(raw) => return Ok(Self { raw: ManuallyDrop::new(raw), file: file.into(), product }),
                Err(error) => causes.push(std::error::Error::source(&error).unwrap_or(&error).to_string()),
            }
        }
        Err(causes.join("; "))
    }

    /// The name by which it was loaded.
    pub fn file(&self) -> &Path {
        &self.file
    }

    /// Finds a function in the library, or in one that it depends on.
    ///
    /// # Safety
    /// `F` is the type of a pointer to the function of that name.
    pub unsafe fn function<F: Copy>(&self, symbol: &'static str) -> Result<Function<F>, Missing> {
        // SAFETY: the caller vouches for the type, and the library is never unloaded.
        let pointer = *unsafe { self.raw.get::<F>(symbol) }.map_err(|_| {
            let message = format!("{} has no {symbol}. Install {}", self.file.display(), self.product);
            Missing { name: symbol, message }
        })?;
        Ok(Function { name: symbol.trim_end_matches("_v2"), pointer })
    }
}

fn is_loaded(file: &Path) -> bool {
    // SAFETY: it loads nothing, so no code of the library runs.
    unsafe {
        libloading::os::unix::Library::open(Some(file.as_os_str()), libc::RTLD_NOLOAD | libc::RTLD_LAZY)
    }
    .is_ok()
}

/// A function's names, parameters and result, as Rust spells them.
pub type Signature = (&'static [&'static str], &'static [&'static str], &'static str);

/// Declares functions that are needed together, and so are found together or not at all.
#[macro_export]
macro_rules! table {
    ($(#[$doc:meta])* $table:ident {
        $(fn $field:ident($($parameter:ty),*) -> $result:ty = $($symbol:ident)|+;)*
    }) => {
        $(#[$doc])*
        #[derive(Debug, Clone, Copy)]
        pub(crate) struct $table {
            $(pub(crate) $field: $crate::loader::Function<unsafe extern "C" fn($($parameter),*) -> $result>,)*
        }

        impl $table {
            /// Finds every function, or names the first that is missing.
            ///
            /// # Safety
            /// The library is the one of that vendor that declares these functions.
            pub(crate) unsafe fn find(
                library: &$crate::loader::Library,
                vendor: $crate::loader::Vendor,
            ) -> ::std::result::Result<Self, $crate::loader::Missing> {
                // SAFETY: in that library, each name has its signature.
                unsafe { Ok(Self { $($field: library.function(vendor.pick(&[$(stringify!($symbol)),+]))?,)* }) }
            }

            #[cfg(all(test, feature = "header-check"))]
            pub(crate) const SIGNATURES: &[$crate::loader::Signature] =
                &[$((&[$(stringify!($symbol)),+], &[$(stringify!($parameter)),*], stringify!($result))),*];
        }
    };
}
