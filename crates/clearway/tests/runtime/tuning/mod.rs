//! The tuner, on an operation whose candidates do what a test tells them to.

mod bounds;
mod choices;
mod file;

use std::hash::{Hash, Hasher};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use clearway::tune::{Candidate, Choice, Operation, Source};
use clearway::{Buffer, Builder, Device, Error, MemoryMode, Result, Stream};
use clearway_testkit::{Gate, eventually};

use crate::rig::{Driver, GIB, MIB, Rig};

/// Far more than a loaded machine adds to a run.
const SLOW: Duration = Duration::from_millis(60);
/// A deadline for tests that expect to reach it.
const BRIEF: Duration = Duration::from_millis(20);

type Trial = dyn Fn(&Stream) -> Result<()> + Send + Sync;

#[derive(Clone)]
struct Way {
    runs: Arc<AtomicU64>,
    workspace_bytes: u64,
    trial: Arc<Trial>,
}

fn way(
    name: &str,
    workspace_bytes: u64,
    trial: impl Fn(&Stream) -> Result<()> + Send + Sync + 'static,
) -> Candidate<Way> {
    Candidate::new(name, Way { runs: Arc::default(), workspace_bytes, trial: Arc::new(trial) })
        .workspace(workspace_bytes)
}

fn fast(name: &str, workspace_bytes: u64) -> Candidate<Way> {
    way(name, workspace_bytes, |stream| stream.run((), |()| ()))
}

fn slow(name: &str, workspace_bytes: u64) -> Candidate<Way> {
    way(name, workspace_bytes, |stream| stream.run((), |()| std::thread::sleep(SLOW)))
}

/// Its runs last until the gate opens.
fn stuck(name: &str, workspace_bytes: u64, gate: &Arc<Gate>) -> Candidate<Way> {
    let gate = gate.clone();
    way(name, workspace_bytes, move |stream| {
        let wait = gate.host_function();
        stream.run((), |()| wait())
    })
}

/// Jobs are equal if their keys are.
#[derive(Clone)]
struct Job {
    key: String,
    library: &'static str,
    scratch_bytes: u64,
    ways: Vec<Candidate<Way>>,
}

impl Job {
    fn new(key: impl ToString, ways: impl IntoIterator<Item = Candidate<Way>>) -> Self {
        Self { key: key.to_string(), library: "1.0", scratch_bytes: MIB, ways: ways.into_iter().collect() }
    }

    fn runs(&self) -> Vec<u64> {
        self.ways.iter().map(|way| way.algorithm().runs.load(Ordering::Relaxed)).collect()
    }
}

impl PartialEq for Job {
    fn eq(&self, other: &Self) -> bool {
        self.key == other.key
    }
}

impl Eq for Job {}

impl Hash for Job {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.key.hash(state);
    }
}

impl Operation for Job {
    const NAME: &str = "job";
    type Algorithm = Way;
    type Scratch = Buffer<u8>;
    type Error = Error;

    fn describe(&self) -> String {
        self.key.clone()
    }

    fn library(&self, _: &Device) -> Result<String> {
        Ok(self.library.to_owned())
    }

    fn candidates(&self, _: &Stream) -> Result<Vec<Candidate<Way>>> {
        Ok(self.ways.clone())
    }

    fn scratch(&self, stream: &Stream) -> Result<Buffer<u8>> {
        // SAFETY: no trial reads it.
        unsafe { stream.uninit(self.scratch_bytes as usize) }
    }

    fn trial(&self, stream: &Stream, way: &Way, _: &mut Buffer<u8>) -> Result<()> {
        way.runs.fetch_add(1, Ordering::Relaxed);
        stream.with_workspace(way.workspace_bytes, |_| (way.trial)(stream))?
    }
}

fn on_host(set_up: impl Fn(Builder) -> Builder) -> Rig {
    Rig::new(Driver::host(16 * GIB, None), MemoryMode::Mapped, set_up)
}

#[track_caller]
fn tuned(stream: &Stream, job: &Job) -> (String, Source) {
    let choice: Choice<Way> = stream.tune(job).unwrap();
    (choice.name().to_owned(), choice.source())
}

fn by(source: Source, name: &str) -> (String, Source) {
    (name.to_owned(), source)
}

/// Asks until the choice is final.
#[track_caller]
fn tuned_at_last(stream: &Stream, job: &Job) -> (String, Source) {
    eventually("the choice is final", || tuned(stream, job).1 != Source::Provisional);
    tuned(stream, job)
}
