//! The settings of PyTorch's allocator that change where a block goes.

const MIB: u64 = 1 << 20;
/// Every size is a multiple of this, unless it is rounded to a division of a power of two.
pub(crate) const MIN_BLOCK_BYTES: u64 = 512;
/// Requests up to this size share a pool, and larger ones another.
pub(crate) const MAX_SMALL_BYTES: u64 = MIB;
/// The small pool's segments and pages, and the unit of the large pool's segments.
pub(crate) const GRANULE_BYTES: u64 = 2 * MIB;
/// From this size on, a request gets a segment of its own.
const MIN_OWN_SEGMENT_BYTES: u64 = 10 * MIB;
/// There is a number of divisions for each power of two from 1 MiB to 32 GiB.
const OCTAVES: usize = 16;
/// Keeps every sum of sizes far from overflow.
const MAX_SETTING_MIB: u64 = 1 << 20;

/// Settings of `PYTORCH_ALLOC_CONF` that change no placement in a replay. Pinned memory's are told by name.
const WITHOUT_EFFECT: [&str; 7] = [
    "backend",
    "expandable_segments",
    "garbage_collection_threshold",
    "graph_capture_record_stream_reuse",
    "per_process_memory_fraction",
    "release_lock_on_cudamalloc",
    "release_lock_on_hipmalloc",
];

/// The settings that both models of PyTorch's allocator follow. The default is PyTorch's.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct PyTorchOptions {
    pub(crate) max_split_bytes: u64,
    pub(crate) max_unsplit_excess_bytes: u64,
    pub(crate) large_segment_bytes: u64,
    divisions: [u64; OCTAVES],
    /// Whether `expandable_segments:False` is spelled out, which keeps Clearway to segments.
    pub turns_expandable_segments_off: bool,
}

impl Default for PyTorchOptions {
    fn default() -> Self {
        Self {
            max_split_bytes: u64::MAX,
            max_unsplit_excess_bytes: 20 * MIB,
            large_segment_bytes: 20 * MIB,
            divisions: [0; OCTAVES],
            turns_expandable_segments_off: false,
        }
    }
}

/// Why a text is no valid `PYTORCH_ALLOC_CONF`.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct OptionsError(String);

impl PyTorchOptions {
    /// These options, changed by a text in the syntax of `PYTORCH_ALLOC_CONF`.
    ///
    /// The models follow `max_split_size_mb`, `roundup_power2_divisions`, `max_non_split_rounding_mb` and
    /// `large_segment_size_mb`. PyTorch's other settings are accepted, and change nothing.
    ///
    /// ```
    /// let options = clearway_trace::PyTorchOptions::default().with("max_split_size_mb:128")?;
    /// assert_eq!(options.to_string(), "max_split_size_mb:128");
    /// # Ok::<(), clearway_trace::OptionsError>(())
    /// ```
    pub fn with(mut self, text: &str) -> Result<Self, OptionsError> {
        settings(text).try_for_each(|setting| self.set(&setting))?;
        if self.max_split_bytes < self.large_segment_bytes {
            let least = self.large_segment_bytes / MIB;
            return Err(OptionsError(format!("max_split_size_mb must be at least {least}")));
        }
        Ok(self)
    }

    /// What a snapshot says of itself. Its figures win over its text, which a later call may have replaced,
    /// and anything that PyTorch would not have written is passed over.
    pub(crate) fn recorded(text: &str, max_split_bytes: Option<u64>, divisions: &[(u64, u64)]) -> Self {
        let mut options = Self::default();
        for setting in settings(text) {
            let _ = options.set(&setting);
            options.turns_expandable_segments_off |= setting == "expandable_segments:False";
        }
        options.max_split_bytes = max_split_bytes.unwrap_or(options.max_split_bytes);
        if options.max_split_bytes < options.large_segment_bytes {
            options.max_split_bytes = u64::MAX;
        }
        for &(mib, count) in divisions.iter().filter(|(_, count)| *count == 0 || count.is_power_of_two()) {
            options.divisions[octave(mib)] = count;
        }
        options
    }

    fn set(&mut self, setting: &str) -> Result<(), OptionsError> {
        let (key, value) = setting.split_once(':').unwrap_or((setting, ""));
        let mebibytes = |least: u64| match value.parse::<u64>() {
            Ok(mib) if (least..=MAX_SETTING_MIB).contains(&mib) => Ok(mib * MIB),
            _ => Err(OptionsError(format!(
                "{key} must be a whole number from {least} to {MAX_SETTING_MIB}, not {value:?}"
            ))),
        };
        match key {
            "max_split_size_mb" => self.max_split_bytes = mebibytes(11)?,
            "max_non_split_rounding_mb" => self.max_unsplit_excess_bytes = mebibytes(11)?,
            "large_segment_size_mb" => self.large_segment_bytes = mebibytes(11)?,
            "roundup_power2_divisions" => {
                self.divisions = divisions(value).ok_or_else(|| {
                    OptionsError(format!(
                        "{key} must be a power of two, or a list such as [256:1,512:2,>:4], not {value:?}"
                    ))
                })?;
            }
            _ if key.starts_with("pinned_") || WITHOUT_EFFECT.contains(&key) => {}
            _ => {
                return Err(OptionsError(format!(
                    "{key:?} is no setting of PyTorch's allocator. The models follow max_split_size_mb, \
                     roundup_power2_divisions, max_non_split_rounding_mb and large_segment_size_mb"
                )));
            }
        }
        Ok(())
    }

    /// The size of the block that a request looks for.
    pub(crate) fn block_bytes(&self, requested_bytes: u64) -> u64 {
        let divisions = self.divisions[octave(requested_bytes / MIB)];
        let unit = if divisions > 1 && requested_bytes > MIN_BLOCK_BYTES.saturating_mul(divisions) {
            (1 << requested_bytes.ilog2()) / divisions
        } else {
            MIN_BLOCK_BYTES
        };
        requested_bytes.max(1).checked_next_multiple_of(unit).unwrap_or(u64::MAX)
    }

    /// What the native policy asks of the driver when no cached block fits.
    pub(crate) fn segment_bytes(&self, block_bytes: u64) -> u64 {
        match block_bytes {
            ..=MAX_SMALL_BYTES => GRANULE_BYTES,
            _ if block_bytes < MIN_OWN_SEGMENT_BYTES => self.large_segment_bytes,
            _ => block_bytes.checked_next_multiple_of(GRANULE_BYTES).unwrap_or(u64::MAX),
        }
    }

    /// The unit in which an expandable segment grows and shrinks.
    pub(crate) fn page_bytes(&self, is_small: bool) -> u64 {
        if is_small { GRANULE_BYTES } else { self.large_segment_bytes }
    }
}

/// The settings that differ from PyTorch's defaults, in the syntax of `PYTORCH_ALLOC_CONF`.
impl std::fmt::Display for PyTorchOptions {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let default = Self::default();
        let sizes = [
            ("large_segment_size_mb", self.large_segment_bytes, default.large_segment_bytes),
            ("max_split_size_mb", self.max_split_bytes, default.max_split_bytes),
            ("max_non_split_rounding_mb", self.max_unsplit_excess_bytes, default.max_unsplit_excess_bytes),
        ];
        let changed = sizes.iter().filter(|(_, bytes, default)| bytes != default);
        let mut parts: Vec<_> = changed.map(|(key, bytes, _)| format!("{key}:{}", bytes / MIB)).collect();
        if self.divisions.iter().any(|&count| count != self.divisions[0]) {
            let each = (0..OCTAVES).map(|index| format!("{}:{}", 1 << index, self.divisions[index]));
            parts.push(format!("roundup_power2_divisions:[{}]", each.collect::<Vec<_>>().join(",")));
        } else if self.divisions[0] != 0 {
            parts.push(format!("roundup_power2_divisions:{}", self.divisions[0]));
        }
        f.write_str(&parts.join(","))
    }
}

/// Splits at the commas outside brackets, and drops white space.
fn settings(text: &str) -> impl Iterator<Item = String> {
    let mut in_list = false;
    let parts = text.split(move |character| {
        in_list = character == '[' || (in_list && character != ']');
        character == ',' && !in_list
    });
    parts.map(|part| part.split_whitespace().collect::<String>()).filter(|part| !part.is_empty())
}

fn octave(mib: u64) -> usize {
    (mib.max(1).ilog2() as usize).min(OCTAVES - 1)
}

/// In a list, the first entry also covers the sizes below it, and `>` those above the entry before it.
fn divisions(value: &str) -> Option<[u64; OCTAVES]> {
    let count = |text: &str| text.parse::<u64>().ok().filter(|count| *count == 0 || count.is_power_of_two());
    let Some(list) = value.strip_prefix('[') else { return Some([count(value)?; OCTAVES]) };
    let (mut divisions, mut previous) = ([0; OCTAVES], None);
    for entry in list.strip_suffix(']')?.split(',') {
        let (size, value) = entry.split_once(':')?;
        if size == ">" {
            divisions[previous.unwrap_or(0) + 1..].fill(count(value)?);
        } else {
            let index = octave(size.parse::<u64>().ok().filter(|mib| mib.is_power_of_two())?);
            divisions[if previous.is_some() { index } else { 0 }..=index].fill(count(value)?);
            previous = Some(index);
        }
    }
    Some(divisions)
}
