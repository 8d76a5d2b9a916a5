//! Writes traces as PyTorch's profiler does, and runs the command on them. Times are in microseconds.

use std::ffi::OsStr;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::{Value, json};

/// Too large for a float to hold with its nanoseconds.
const EPOCH_US: i64 = 1_712_867_402_000_000;
pub(crate) const MS: i64 = 1000;

#[derive(Clone)]
pub(crate) struct Trace {
    pub(crate) events: Vec<Value>,
    pub(crate) rank: u32,
    pub(crate) world_size: u32,
    /// Where the next events go.
    pub(crate) thread: u32,
    pub(crate) device: u32,
    pub(crate) stream: u32,
}

impl Trace {
    pub(crate) fn of_rank(rank: u32, world_size: u32) -> Self {
        Self { events: Vec::new(), rank, world_size, thread: 1, device: 0, stream: 7 }
    }

    /// A healthy job of one rank, at work in its first 10 ms and again at 1 s, when the profiler stops.
    pub(crate) fn new() -> Self {
        let mut trace = Self::of_rank(0, 1);
        trace.work(0);
        trace.work(1000 * MS);
        trace.call("cudaDeviceSynchronize", 1010 * MS, 20);
        trace
    }

    /// Short kernels for at most 10 ms.
    pub(crate) fn work(&mut self, start: i64) {
        let mut random = fastrand::Rng::with_seed(start.cast_unsigned());
        for at in (start..start + 10 * MS).step_by(500) {
            self.frame("cpu_op", "aten::add", at, 40);
            self.launch("add_kernel", (at + 5, random.i64(4..30)), (at + 50, random.i64(5..400)));
        }
    }

    pub(crate) fn frame(&mut self, category: &str, name: &str, start: i64, duration: i64) -> &mut Value {
        self.events.push(json!({"ph": "X", "cat": category, "name": name, "pid": 100 + self.rank,
            "tid": self.thread, "ts": EPOCH_US + start, "dur": duration, "args": {}}));
        self.events.last_mut().unwrap()
    }

    pub(crate) fn call(&mut self, name: &str, start: i64, duration: i64) -> &mut Value {
        let correlation = self.events.len();
        let call = self.frame("cuda_runtime", name, start, duration);
        call["args"]["correlation"] = correlation.into();
        call
    }

    /// A launch and its kernel, each with a start and a duration.
    pub(crate) fn launch(&mut self, name: &str, call: (i64, i64), kernel: (i64, i64)) -> &mut Value {
        let correlation = self.call("cudaLaunchKernel", call.0, call.1)["args"]["correlation"].clone();
        let Self { device, stream, .. } = *self;
        let kernel = self.frame("kernel", name, kernel.0, kernel.1);
        (kernel["pid"], kernel["tid"]) = (device.into(), stream.into());
        kernel["args"] = json!({"device": device, "stream": stream, "correlation": correlation});
        kernel
    }

    pub(crate) fn long_kernel(&mut self, start: i64, duration: i64) {
        self.launch("long_kernel", (start - 20, 10), (start, duration));
    }

    pub(crate) fn collective(&mut self, group: u32, issued: i64, kernel: (i64, i64)) -> &mut Value {
        let stream = std::mem::replace(&mut self.stream, 20 + group);
        self.launch("ncclDevKernel_Generic(ncclDevComm*)", (issued, 10), kernel);
        self.stream = stream;
        let arguments = &mut self.events.last_mut().unwrap()["args"];
        arguments["Process Group Name"] = group.to_string().into();
        arguments["Collective name"] = "allreduce".into();
        arguments
    }

    /// The events are shuffled, and the header follows them.
    pub(crate) fn text(&self) -> String {
        let mut events = self.events.clone();
        fastrand::Rng::with_seed(self.rank.into()).shuffle(&mut events);
        let header = json!({"rank": self.rank, "world_size": self.world_size});
        format!("{{\"traceEvents\": {:#},\n\"distributedInfo\": {header}}}", Value::from(events))
    }

    pub(crate) fn check(&self) -> Report {
        check_job(std::slice::from_ref(self))
    }
}

/// A small made-up trace, or a folder of them.
pub(crate) fn sample(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/profiles/traces").join(name)
}

pub(crate) fn gzip(content: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::default());
    encoder.write_all(content).unwrap();
    encoder.finish().unwrap()
}

pub(crate) fn folder_of(files: impl IntoIterator<Item = impl AsRef<[u8]>>) -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    for (index, content) in files.into_iter().enumerate() {
        std::fs::write(folder.path().join(format!("file-{index}")), content).unwrap();
    }
    folder
}

/// The exit status, standard output and standard error.
pub(crate) fn clearway(command: &str, path: impl AsRef<OsStr>, options: &[&str]) -> (i32, String, String) {
    let output =
        Command::new(env!("CARGO_BIN_EXE_clearway")).arg(command).arg(path).args(options).output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    (output.status.code().unwrap(), text(output.stdout), text(output.stderr))
}

pub(crate) fn check_job(traces: &[Trace]) -> Report {
    Report::of(folder_of(traces.iter().map(Trace::text)).path())
}

pub(crate) fn check_bytes(content: impl AsRef<[u8]>) -> Report {
    Report::of(folder_of([content]).path().join("file-0"))
}

pub(crate) struct Report(pub(crate) Value);

impl Report {
    /// Also checks what holds for every result, and that no progress bar reaches a pipe.
    pub(crate) fn of(path: impl AsRef<OsStr>) -> Self {
        let (status, output, errors) = clearway("check", path, &["--json"]);
        assert_eq!(errors, "");
        let report: Value = serde_json::from_str(&output).unwrap();
        let findings = report["findings"].as_array().unwrap();
        assert_eq!(report["schema"], 1);
        assert_eq!(
            (status, report["verdict"] == "problems"),
            (i32::from(!findings.is_empty()), !findings.is_empty())
        );
        assert!(findings.iter().all(|finding| finding["advice"].as_str().unwrap().len() > 20), "{report:#}");
        Self(report)
    }

    pub(crate) fn kinds(&self, list: &str) -> Vec<&str> {
        self.0[list].as_array().unwrap().iter().map(|item| item["kind"].as_str().unwrap()).collect()
    }

    /// The findings are of exactly these kinds, and the first one's message has all these parts.
    #[track_caller]
    pub(crate) fn assert_finds(&self, kinds: &[&str], parts: &[&str]) {
        assert_eq!(self.kinds("findings"), kinds, "{:#}", self.0);
        let message = self.0["findings"][0]["message"].as_str().unwrap();
        assert!(parts.iter().all(|part| message.contains(part)), "{message:?} lacks one of {parts:?}");
    }

    #[track_caller]
    pub(crate) fn assert_clean(&self) {
        assert_eq!(self.0["verdict"], "clean", "{:#}", self.0);
    }

    #[track_caller]
    pub(crate) fn assert_cannot_tell(&self, reason: &str) {
        assert_eq!(self.0["verdict"], "cannot-tell", "{:#}", self.0);
        self.assert_says("unknowns", reason);
    }

    #[track_caller]
    pub(crate) fn assert_says(&self, list: &str, part: &str) {
        assert!(self.0[list].to_string().contains(part), "{list} lack {part:?}: {:#}", self.0);
    }
}
