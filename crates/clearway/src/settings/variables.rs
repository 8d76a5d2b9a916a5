//! The one place that reads `CLEARWAY_*` variables.

use super::{Backend, Builder, MemoryMode, Mode, Setting, SettingSource, Settings};
use crate::units::{Bytes, parse_bytes, parse_duration};
use crate::{Error, Result};

struct Variable {
    name: &'static str,
    expected: &'static str,
    show: fn(&Settings) -> String,
    apply: fn(Builder, &str) -> Option<Builder>,
}

const SIZE: &str = "a size such as 512MiB or 24GiB";
const TIME: &str = "a time such as 250ms, 30s or 5min";
/// The only kind of value whose case matters.
const PATH: &str = "a path";
const COUNT: &str = "a whole number from 1 to 1024";

/// Any of these turns caching off.
const fn no_caching(name: &'static str) -> Variable {
    Variable {
        name,
        expected: "1 or 0",
        show: |settings| u8::from(!settings.caching).to_string(),
        apply: |builder, text| Some(if parse_switch(text)? { builder.caching(false) } else { builder }),
    }
}

const VARIABLES: &[Variable] = &[
    Variable {
        name: "CLEARWAY_BACKEND",
        expected: "auto, host, cuda or hip",
        show: |settings| named(settings.backend),
        apply: |builder, text| match text {
            "auto" => Some(builder),
            _ => Some(builder.backend(Backend::named(text)?)),
        },
    },
    Variable {
        name: "CLEARWAY_MEMORY_MODE",
        expected: "auto, mapped or segment",
        show: |settings| named(settings.memory_mode),
        apply: |builder, text| match text {
            "auto" => Some(builder),
            "mapped" => Some(builder.memory_mode(MemoryMode::Mapped)),
            "segment" => Some(builder.memory_mode(MemoryMode::Segment)),
            _ => None,
        },
    },
    Variable {
        name: "CLEARWAY_MEMORY_LIMIT",
        expected: SIZE,
        show: |settings| or(settings.memory_limit.map(Bytes), "none"),
        apply: |builder, text| Some(builder.memory_limit(parse_bytes(text)?)),
    },
    Variable {
        name: "CLEARWAY_KEEP_FREE",
        expected: SIZE,
        show: |settings| Bytes(settings.allocator.keep_free).to_string(),
        apply: |builder, text| Some(builder.keep_free(parse_bytes(text)?)),
    },
    Variable {
        name: "CLEARWAY_DETERMINISTIC",
        expected: "1 or 0",
        show: |settings| u8::from(settings.allocator.deterministic).to_string(),
        apply: |builder, text| Some(builder.deterministic(parse_switch(text)?)),
    },
    no_caching("PYTORCH_NO_CUDA_MEMORY_CACHING"),
    no_caching("PYTORCH_NO_HIP_MEMORY_CACHING"),
    no_caching("CLEARWAY_NO_CACHING"),
    Variable {
        name: "CLEARWAY_OOM_WAIT",
        expected: TIME,
        show: |settings| format!("{:?}", settings.allocator.oom_wait),
        apply: |builder, text| Some(builder.oom_wait(parse_duration(text)?)),
    },
    Variable {
        name: "CLEARWAY_EMPTY_CACHE_WAIT",
        expected: "a time such as 250ms or 5s, or none",
        show: |settings| settings.empty_cache_wait.map_or("none".to_owned(), |wait| format!("{wait:?}")),
        apply: |builder, text| {
            Some(if text.eq_ignore_ascii_case("none") {
                builder
            } else {
                builder.empty_cache_wait(parse_duration(text)?)
            })
        },
    },
    Variable {
        name: "CLEARWAY_CONTEXT_EVENTS",
        expected: "1 or 0",
        show: |settings| u8::from(settings.context_events).to_string(),
        apply: |builder, text| Some(builder.context_events(parse_switch(text)?)),
    },
    Variable {
        name: "CLEARWAY_BACKGROUND",
        expected: "1 or 0",
        show: |settings| u8::from(settings.allocator.background).to_string(),
        apply: |builder, text| Some(builder.background(parse_switch(text)?)),
    },
    Variable {
        name: "CLEARWAY_COLLECTIVE_TIMEOUT",
        expected: TIME,
        show: |settings| format!("{:?}", settings.collective_timeout),
        apply: |builder, text| Some(builder.collective_timeout(parse_duration(text)?)),
    },
    Variable {
        name: "CLEARWAY_TUNING",
        expected: "auto, off, heuristic, search or deterministic",
        show: |settings| named(settings.tuning.mode),
        apply: |builder, text| match text {
            "auto" => Some(builder),
            "off" | "0" => Some(builder.tuning(Mode::Off)),
            "heuristic" => Some(builder.tuning(Mode::Heuristic)),
            "search" => Some(builder.tuning(Mode::Search)),
            "deterministic" => Some(builder.tuning(Mode::Deterministic)),
            _ => None,
        },
    },
    Variable {
        name: "CLEARWAY_TUNING_TIME",
        expected: TIME,
        show: |settings| format!("{:?}", settings.tuning.time),
        apply: |builder, text| Some(builder.tuning_time(parse_duration(text)?)),
    },
    Variable {
        name: "CLEARWAY_TUNING_MEMORY",
        expected: SIZE,
        show: |settings| Bytes(settings.tuning.memory_bytes).to_string(),
        apply: |builder, text| Some(builder.tuning_memory(parse_bytes(text)?)),
    },
    Variable {
        name: "CLEARWAY_TUNING_FILE",
        expected: PATH,
        show: |settings| or(settings.tuning.file.as_ref().map(|path| path.display()), "none"),
        apply: |builder, text| {
            Some(builder.tuning_file((!text.eq_ignore_ascii_case("none")).then(|| text.into())))
        },
    },
    Variable {
        name: "CLEARWAY_TUNING_WAIT",
        expected: TIME,
        show: |settings| format!("{:?}", settings.tuning_wait),
        apply: |mut builder, text| {
            builder.0.tuning_wait = parse_duration(text)?;
            Some(builder)
        },
    },
    Variable {
        name: "CLEARWAY_WATCH",
        expected: TIME,
        show: |settings| or(settings.watch.map(|time| format!("{time:?}")), "off"),
        apply: |mut builder, text| {
            builder.0.watch = Some(parse_duration(text)?).filter(|time| !time.is_zero());
            Some(builder)
        },
    },
    Variable {
        name: "CLEARWAY_FIXES_ONLY",
        expected: "1 or 0",
        show: |settings| u8::from(settings.fixes_only).to_string(),
        apply: |mut builder, text| {
            builder.0.fixes_only = parse_switch(text)?;
            Some(builder)
        },
    },
    Variable {
        name: "CLEARWAY_REPORT",
        expected: "1 or 0",
        show: |settings| u8::from(settings.report).to_string(),
        apply: |mut builder, text| {
            builder.0.report = parse_switch(text)?;
            Some(builder)
        },
    },
    Variable {
        name: "CLEARWAY_CHECK",
        expected: "1 or 0",
        show: |settings| u8::from(settings.check.is_on).to_string(),
        apply: |builder, text| Some(builder.check(parse_switch(text)?)),
    },
    Variable {
        name: "CLEARWAY_STRICT",
        expected: "1 or 0",
        show: |settings| u8::from(settings.check.is_strict).to_string(),
        apply: |builder, text| Some(builder.strict(parse_switch(text)?)),
    },
    Variable {
        name: "CLEARWAY_DEADLOCK_GRACE",
        expected: TIME,
        show: |settings| format!("{:?}", settings.check.grace),
        apply: |builder, text| Some(builder.deadlock_grace(parse_duration(text)?)),
    },
    Variable {
        name: "CLEARWAY_DUMP_DIR",
        expected: PATH,
        show: |settings| or(settings.check.dump_dir.as_ref().map(|path| path.display()), "none"),
        apply: |builder, text| Some(builder.dump_dir(text)),
    },
    Variable {
        name: "CLEARWAY_TRACE_FILE",
        expected: PATH,
        show: |settings| or(settings.check.trace_file.as_ref().map(|path| path.display()), "none"),
        apply: |builder, text| Some(builder.trace_file(text)),
    },
    Variable {
        name: "CLEARWAY_HOST_DEVICES",
        expected: COUNT,
        show: |settings| settings.host.devices.to_string(),
        apply: |builder, text| Some(builder.host_devices(parse_count(text)?)),
    },
    Variable {
        name: "CLEARWAY_HOST_CAPACITY",
        expected: SIZE,
        show: |settings| or(settings.host.capacity_bytes.map(Bytes), "the machine's memory"),
        apply: |builder, text| Some(builder.host_capacity(parse_bytes(text)?)),
    },
    Variable {
        name: "CLEARWAY_HOST_SEED",
        expected: "a whole number",
        show: |settings| or(settings.host.seed, "none"),
        apply: |builder, text| Some(builder.host_seed(text.parse().ok()?)),
    },
    Variable {
        name: "CLEARWAY_HOST_QUEUES",
        expected: COUNT,
        show: |settings| or(settings.host.queues, "one per stream"),
        apply: |builder, text| Some(builder.host_queues(parse_count(text)?)),
    },
];

fn or(value: Option<impl ToString>, absent: &str) -> String {
    value.map_or_else(|| absent.to_owned(), |value| value.to_string())
}

fn named(choice: Option<impl std::fmt::Debug>) -> String {
    or(choice.map(|choice| format!("{choice:?}").to_lowercase()), "auto")
}

fn parse_switch(text: &str) -> Option<bool> {
    match text {
        "1" | "true" | "on" | "yes" => Some(true),
        "0" | "false" | "off" | "no" => Some(false),
        _ => None,
    }
}

fn parse_count(text: &str) -> Option<usize> {
    text.parse().ok().filter(|count| (1..=1024).contains(count))
}

impl Builder {
    /// Starts from the `CLEARWAY_*` variables. One that is empty counts as not set.
    pub fn from_env() -> Result<Self> {
        Self::from_variables(|name| Some(std::env::var_os(name)?.to_string_lossy().into_owned()))
    }

    fn from_variables(lookup: impl Fn(&str) -> Option<String>) -> Result<Self> {
        VARIABLES.iter().try_fold(Self::default(), |builder, &Variable { name, expected, show, apply }| {
            let Some(value) = lookup(name).filter(|value| !value.trim().is_empty()) else {
                return Ok(builder);
            };
            let text = if expected == PATH { value.clone() } else { value.to_ascii_lowercase() };
            let applied = apply(builder, text.trim());
            let mut builder = applied.ok_or(Error::Setting { name, value, expected })?;
            builder.0.from_variables.push((name, show(&builder.0)));
            Ok(builder)
        })
    }

    /// Each setting as it stands, and where it came from.
    pub fn settings(&self) -> Vec<Setting> {
        let defaults = Self::default();
        let describe = |&Variable { name, show, .. }| {
            let value = show(&self.0);
            let source = if self.0.from_variables.contains(&(name, value.clone())) {
                SettingSource::Variable
            } else if value == show(&defaults.0) {
                SettingSource::Default
            } else {
                SettingSource::Builder
            };
            Setting { name, value, source }
        };
        // One setting has several names. It is listed under those that were set, or else under our own.
        let is_set = |name| self.0.from_variables.iter().any(|(set, _)| *set == name);
        let borrowed =
            self.0.from_variables.iter().any(|(name, value)| name.starts_with("PYTORCH") && value == "1");
        let is_listed = |variable: &&Variable| match variable.name {
            "CLEARWAY_NO_CACHING" => is_set(variable.name) || !borrowed,
            name => name.starts_with("CLEARWAY") || is_set(name),
        };
        VARIABLES.iter().filter(is_listed).map(describe).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with(name: &str, value: &str) -> Result<Builder> {
        Builder::from_variables(|asked| (asked == name).then(|| value.to_owned()))
    }

    #[test]
    fn a_bad_value_is_an_error_that_names_its_variable() {
        for variable in VARIABLES.iter().filter(|variable| variable.expected != PATH) {
            let message = with(variable.name, "-3 bananas").unwrap_err().to_string();
            assert!(message.contains(variable.name) && message.contains("-3 bananas"), "{message}");
        }
    }

    #[test]
    fn each_setting_says_where_it_came_from() {
        let settings = with("CLEARWAY_MEMORY_LIMIT", "2GiB").unwrap().host_seed(7).settings();
        let find = |name| settings.iter().find(|s| s.name == name).map(|s| (s.value.as_str(), s.source));
        assert_eq!(find("CLEARWAY_MEMORY_LIMIT"), Some(("2 GiB", SettingSource::Variable)));
        assert_eq!(find("CLEARWAY_HOST_SEED"), Some(("7", SettingSource::Builder)));
        assert_eq!(find("CLEARWAY_BACKEND"), Some(("auto", SettingSource::Default)));
    }

    #[test]
    fn values_are_read_whatever_their_case_and_padding() {
        assert_eq!(
            with("CLEARWAY_MEMORY_MODE", " Segment\r").unwrap().0.memory_mode,
            Some(MemoryMode::Segment)
        );
        assert_eq!(with("CLEARWAY_MEMORY_LIMIT", "2GiB").unwrap().0.memory_limit, Some(2 << 30));
        assert_eq!(with("CLEARWAY_MEMORY_LIMIT", "").unwrap().0.memory_limit, None);
        assert_eq!(with("CLEARWAY_TUNING_FILE", "A/b ").unwrap().0.tuning.file, Some("A/b".into()));
    }
}
