//! How much scratch memory BLAS gets, by the variables and the defaults that PyTorch has.

use crate::{Backend, Device};

const KIB: u64 = 1 << 10;
const MIB: u64 = 1 << 20;

/// In each list, the first that is set wins. Only the first applies off ROCm.
const BLAS_VARIABLES: &[&str] =
    &["CUBLAS_WORKSPACE_CONFIG", "HIPBLAS_WORKSPACE_CONFIG", "ROCBLAS_WORKSPACE_CONFIG"];
const LT_VARIABLES: &[&str] = &["CUBLASLT_WORKSPACE_SIZE", "HIPBLASLT_WORKSPACE_SIZE"];

/// The size of the workspace that BLAS and Lt share on each stream of a device, as
/// `clearway_math::Blas::workspace` gives it.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct BlasWorkspace {
    /// How much of it BLAS may use.
    pub blas_bytes: u64,
    /// How much of it Lt may use.
    pub lt_bytes: u64,
    /// What decided the larger of the two: a variable's name, `default` or `setter`.
    pub source: &'static str,
    /// What the user should hear of, such as a variable that was ignored.
    pub warnings: Vec<String>,
}

// The constructors serve `clearway-math` and the command, and are not stable.
impl BlasWorkspace {
    /// The size that the process's variables ask for.
    #[doc(hidden)]
    pub fn from_env(device: &Device) -> Self {
        Self::from_variables(device, |name| Some(std::env::var_os(name)?.to_string_lossy().into_owned()))
    }

    /// Like [`Self::from_env`], with the variables that `lookup` finds.
    #[doc(hidden)]
    pub fn from_variables(device: &Device, lookup: impl Fn(&str) -> Option<String>) -> Self {
        let is_rocm = device.interop().backend() == Backend::Hip;
        let mut warnings = Vec::new();
        let mut read = |names: &[&'static str], parse: fn(&str) -> Option<u64>, form: &str, default: u64| {
            let names = if is_rocm { names } else { &names[..1] };
            let (name, value) = names.iter().find_map(|&name| Some((name, lookup(name)?)))?;
            let bytes = parse(&value);
            if bytes.is_none() {
                warnings.push(format!(
                    "{name} is {value:?}, but must be {form}, and below 2^64 bytes. Using {default} bytes"
                ));
            }
            Some((bytes?, name))
        };
        let default = default_bytes(device);
        let blas = read(BLAS_VARIABLES, sum_of_pairs, ":SIZE:COUNT pairs in KiB, such as :4096:8", default);
        let blas = blas.unwrap_or((default, "default"));
        let lt = read(LT_VARIABLES, leading_kib, "a number of KiB, such as 1024", blas.0).unwrap_or(blas);
        let source = if lt.0 > blas.0 { lt.1 } else { blas.1 };
        Self { blas_bytes: blas.0, lt_bytes: lt.0, source, warnings }.checked(device)
    }

    /// The size that a program has set for both, whatever the variables say.
    #[doc(hidden)]
    pub fn from_setter(device: &Device, bytes: u64) -> Self {
        Self { blas_bytes: bytes, lt_bytes: bytes, source: "setter", warnings: Vec::new() }.checked(device)
    }

    /// What each stream holds.
    pub fn bytes(&self) -> u64 {
        self.blas_bytes.max(self.lt_bytes)
    }

    fn checked(mut self, device: &Device) -> Self {
        if self.blas_bytes == 0 && device.interop().backend() == Backend::Hip {
            self.warnings.push(format!(
                "with a workspace of 0, hipBLAS allocates for itself on {}. That memory counts as outside \
                 Clearway, and any product may wait for the device. Give it a workspace, such as :4096:8",
                device.name()
            ));
        }
        self
    }
}

fn default_bytes(device: &Device) -> u64 {
    match (device.interop().backend(), device.driver().info().capability) {
        (Backend::Cuda, Some((9.., _))) => 32 * MIB,
        // MI300 is gfx942, and its successors are gfx950 and gfx1250. Radeons lie between them.
        (Backend::Hip, Some((9, 4..) | (12, 5..))) => 128 * MIB,
        (Backend::Hip, _) => 32 * MIB,
        _ => (4096 * 2 + 16 * 8) * KIB,
    }
}

/// The digits that `text` starts with, and the rest.
fn split_digits(text: &str) -> (&str, &str) {
    text.split_at(text.find(|c: char| !c.is_ascii_digit()).unwrap_or(text.len()))
}

/// Adds up every `:SIZE:COUNT`, and skips other text. `None` if there is no pair, or the sum overflows.
fn sum_of_pairs(text: &str) -> Option<u64> {
    let (mut fields, mut total) = (text.split(':').skip(1).map(split_digits).peekable(), None::<u64>);
    while let Some((size, rest)) = fields.next() {
        let is_size = !size.is_empty() && rest.is_empty();
        if let Some((count, _)) = fields.next_if(|(count, _)| is_size && !count.is_empty()) {
            let bytes = size.parse::<u64>().ok()?.checked_mul(count.parse().ok()?)?.checked_mul(KIB)?;
            total = Some(total.unwrap_or(0).checked_add(bytes)?);
        }
    }
    total
}

fn leading_kib(text: &str) -> Option<u64> {
    split_digits(text.trim_start()).0.parse::<u64>().ok()?.checked_mul(KIB)
}
