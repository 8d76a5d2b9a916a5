//! Loads a vendor library at run time, and finds its functions.
//!
//! **This crate is internal.** Any release may change any of its items. To wrap a library of your own, use
//! [`clearway::interop`].
//!
//! A library is never unloaded: its threads and its handles outlive any value of ours.

#[cfg(feature = "header-check")]
pub mod headers;

use std::collections::HashMap;
use std::mem::ManuallyDrop;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use clearway::{Backend, Device};

/// A library or one of its functions was not found. It says what to install.
#[derive(Debug, Clone, thiserror::Error)]
#[error("{0}")]
pub struct Missing(String);

impl From<Missing> for clearway::Error {
    fn from(missing: Missing) -> Self {
        Self::Unsupported(missing.0)
    }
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
    /// `None` for a host device.
    pub fn of(device: &Device) -> Option<Self> {
        match device.interop().backend() {
            Backend::Cuda => Some(Self::Cuda),
            Backend::Hip => Some(Self::Hip),
            _ => None,
        }
    }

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
pub struct Library {
    raw: ManuallyDrop<libloading::Library>,
    file: PathBuf,
    spec: &'static Spec,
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
    /// Takes the first of the spec's files that the process has already, since another release would bring a
    /// second copy of the vendor's runtime. With none, it loads the first that the loader accepts.
    pub fn load(device: &Device, spec: &'static Spec) -> Result<Self, Missing> {
        let substitutes = device.interop().state(Substitutes::default);
        let substitute = substitutes.0.lock().unwrap_or_else(PoisonError::into_inner).get(spec.name).cloned();
        let is_substituted = substitute.is_some();
        let mut files: Vec<_> =
            substitute.map_or_else(|| spec.files.iter().map(PathBuf::from).collect(), |file| vec![file]);
        files.sort_by_cached_key(|file| !is_loaded(file));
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
        let next = match wheel_folder(spec).filter(|_| !is_substituted) {
            Some(folder) => format!(
                "A Python wheel has it, where the loader does not look: add {} to LD_LIBRARY_PATH",
                folder.display()
            ),
            None => format!("Install {}, or add its folder to LD_LIBRARY_PATH", spec.product),
        };
        Err(Missing(format!("{} cannot load {} ({}). {next}", device.name(), spec.name, causes.join("; "))))
    }

    /// Finds a function in the library, or in one that it depends on.
    ///
    /// # Safety
    /// `F` is the type of a pointer to the function of that name.
    pub unsafe fn function<F: Copy>(&self, symbol: &'static str) -> Result<Function<F>, Missing> {
        // SAFETY: the caller vouches for the type, and the library is never unloaded.
        let pointer = *unsafe { self.raw.get::<F>(symbol) }.map_err(|_| {
            let (file, product) = (self.file.display(), self.spec.product);
            Missing(format!("{file} has no {symbol}. Install {product}"))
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

/// Where one of NVIDIA's wheels has the library, in a Python whose `bin` is on `PATH`, if the loader has not been
/// told of that folder. It is only advice: which Python is active must not decide what a program loads.
fn wheel_folder(spec: &Spec) -> Option<PathBuf> {
    let listed =
        |name| std::env::split_paths(&std::env::var_os(name).unwrap_or_default()).collect::<Vec<_>>();
    let entries =
        |folder: PathBuf| folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.path());
    listed("PATH")
        .iter()
        .filter_map(|bin| bin.parent())
        .flat_map(|prefix| entries(prefix.join("lib")))
        .flat_map(|python| entries(python.join("site-packages/nvidia")))
        .map(|wheel| wheel.join("lib"))
        .find(|folder| spec.files.iter().any(|file| folder.join(file).exists()))
        .filter(|folder| !listed("LD_LIBRARY_PATH").contains(folder))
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
            $(pub(crate) $field: $crate::Function<unsafe extern "C" fn($($parameter),*) -> $result>,)*
        }

        impl $table {
            /// Finds every function, or names the first that is missing.
            ///
            /// # Safety
            /// The library is the one of that vendor that declares these functions.
            pub(crate) unsafe fn find(
                library: &$crate::Library,
                vendor: $crate::Vendor,
            ) -> ::std::result::Result<Self, $crate::Missing> {
                // SAFETY: in that library, each name has its signature.
                unsafe { Ok(Self { $($field: library.function(vendor.pick(&[$(stringify!($symbol)),+]))?,)* }) }
            }

            #[cfg(all(test, feature = "header-check"))]
            pub(crate) const SIGNATURES: &[$crate::Signature] =
                &[$((&[$(stringify!($symbol)),+], &[$(stringify!($parameter)),*], stringify!($result))),*];
        }
    };
}
