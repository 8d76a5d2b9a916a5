//! What doctor found, in the shape of its JSON. Scripts depend on these names: add to them, and change none.

use clearway::{MemoryMode, SettingSource};
use serde::Serialize;

#[derive(Serialize)]
pub(super) struct Report {
    pub schema: u32,
    pub version: &'static str,
    /// The one in force, if it could start.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub backend: Option<&'static str>,
    pub backends: Vec<BackendReport>,
    pub settings: Vec<Setting>,
    pub devices: Vec<DeviceReport>,
    pub problems: Vec<String>,
}

#[derive(Serialize)]
pub(super) struct BackendReport {
    pub name: &'static str,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub library: Option<Library>,
    pub device_count: usize,
    /// Why it cannot be used.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub unavailable: Option<String>,
}

#[derive(Serialize)]
pub(super) struct Library {
    pub path: String,
    pub version: String,
}

#[derive(Serialize)]
pub(super) struct Setting {
    pub name: &'static str,
    pub value: String,
    pub source: &'static str,
}

impl From<clearway::Setting> for Setting {
    fn from(setting: clearway::Setting) -> Self {
        // The command takes its settings from nowhere else.
        let source = if setting.source == SettingSource::Default { "default" } else { "environment" };
        Self { name: setting.name, value: setting.value, source }
    }
}

#[derive(Serialize)]
pub(super) struct DeviceReport {
    pub name: String,
    pub model: String,
    pub memory: Memory,
    pub memory_mode: &'static str,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mapping_fault: Option<String>,
    pub blas_workspace: BlasWorkspace,
    /// In the mode in force, and then in segment mode if mapped mode failed.
    pub self_tests: Vec<SelfTest>,
}

#[derive(Serialize)]
pub(super) struct Memory {
    pub total_bytes: u64,
    pub free_bytes: u64,
    pub outside_bytes: u64,
}

#[derive(Serialize)]
pub(super) struct BlasWorkspace {
    pub bytes: u64,
    pub source: &'static str,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub warnings: Vec<String>,
}

impl From<clearway::interop::BlasWorkspace> for BlasWorkspace {
    fn from(size: clearway::interop::BlasWorkspace) -> Self {
        Self { bytes: size.bytes(), source: size.source, warnings: size.warnings }
    }
}

#[derive(Serialize)]
pub(super) struct SelfTest {
    pub memory_mode: &'static str,
    pub passed: bool,
    #[serde(flatten)]
    pub evidence: Option<Evidence>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub failure: Option<String>,
}

/// What a self-test that passed has done. The last two figures are the allocator's own.
#[derive(Default, Serialize)]
pub(super) struct Evidence {
    pub verified_bytes: u64,
    pub pages_moved: u64,
    pub released_bytes: u64,
}

impl SelfTest {
    pub(super) fn new(mode: MemoryMode, outcome: Result<Evidence, String>) -> Self {
        let (evidence, failure) = match outcome {
            Ok(evidence) => (Some(evidence), None),
            Err(failure) => (None, Some(failure)),
        };
        Self { memory_mode: mode_word(mode), passed: failure.is_none(), evidence, failure }
    }
}

pub(super) fn mode_word(mode: MemoryMode) -> &'static str {
    if mode == MemoryMode::Mapped { "mapped" } else { "segment" }
}
